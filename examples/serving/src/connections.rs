//! Accepts connections, and closes those that stall. `axum::serve` has no settings for this.

use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio_io_timeout::TimeoutStream;

/// The most that a connection buffers, which is also the limit on a request's headers.
const BUFFER_BYTES: usize = 32 << 10;

/// An error such as a lack of file descriptors lasts, so trying again at once would only spin.
const RETRY_AFTER: Duration = Duration::from_millis(50);

/// Trouble that lasts is logged this often.
const WARN_EVERY: Duration = Duration::from_secs(1);

pub struct Connections {
    listener: TcpListener,
    places: Arc<Semaphore>,
    idle: Duration,
    warned: Option<Instant>,
}

impl Connections {
    pub fn new(listener: TcpListener, most: usize, idle: Duration) -> Self {
        Self {
            listener,
            places: Arc::new(Semaphore::new(most)),
            idle,
            warned: None,
        }
    }

    /// Serves `app` until `stop` resolves, and then finishes the requests under way.
    pub async fn serve(mut self, app: Router, stop: impl Future<Output = ()>) {
        let mut http = http1::Builder::new();
        // This timer starts when the connection opens or a response ends, so it covers idling too.
        http.timer(TokioTimer::new()).header_read_timeout(self.idle);
        http.max_buf_size(BUFFER_BYTES);

        let open = GracefulShutdown::new();
        let mut stop = std::pin::pin!(stop);
        loop {
            let (stream, place) = tokio::select! {
                accepted = self.accept() => accepted,
                () = &mut stop => break,
            };
            // A streamed response is many small writes.
            _ = stream.set_nodelay(true);
            let mut stream = TimeoutStream::new(stream);
            stream.set_write_timeout(Some(self.idle));
            let service = TowerToHyperService::new(app.clone());
            let connection = http.serve_connection(TokioIo::new(Box::pin(stream)), service);
            let connection = open.watch(connection);
            tokio::spawn(async move {
                if let Err(error) = connection.await {
                    tracing::debug!(%error, "closed a connection");
                }
                drop(place);
            });
        }
        drop(self.listener);
        open.shutdown().await;
    }

    async fn accept(&mut self) -> (TcpStream, OwnedSemaphorePermit) {
        if self.places.available_permits() == 0 {
            self.warn("the limit on connections is reached");
        }
        let place = Arc::clone(&self.places).acquire_owned().await;
        let place = place.expect("the semaphore is never closed");
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => return (stream, place),
                // The client left while it waited, which says nothing about the next one.
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    self.warn(&format!("cannot accept: {error}"));
                    tokio::time::sleep(RETRY_AFTER).await;
                }
            }
        }
    }

    fn warn(&mut self, why: &str) {
        if self.warned.is_none_or(|last| last.elapsed() >= WARN_EVERY) {
            self.warned = Some(Instant::now());
            tracing::warn!("new connections wait: {why}");
        }
    }
}
