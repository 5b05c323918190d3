//! Clients that stall cannot keep the server's connections or memory.

use std::io;
use std::net::SocketAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tracing::subscriber::DefaultGuard;

use super::{LOOSE, Server};
use crate::body::MOST_LARGE_BODIES;
use crate::server::Limits;

/// A timeout that a test waits out.
const BRIEF: u32 = 100;

const HEALTH: &str = "GET /healthz HTTP/1.1\r\nHost: test\r\n\r\n";
const LAST_HEALTH: &str = "GET /healthz HTTP/1.1\r\nHost: test\r\nConnection: close\r\n\r\n";

fn address(server: &Server) -> SocketAddr {
    server.url["http://".len()..].parse().unwrap()
}

async fn send(server: &Server, text: &str) -> TcpStream {
    let mut client = TcpStream::connect(address(server)).await.unwrap();
    // The server may refuse a request before it is all sent.
    _ = client.write_all(text.as_bytes()).await;
    client
}

/// A search that promises a body of `length` bytes, and has only `sent` of them.
fn partial_search(length: usize, sent: usize) -> String {
    let body = " ".repeat(sent);
    format!("POST /search HTTP/1.1\r\nHost: test\r\nContent-Length: {length}\r\n\r\n{body}")
}

async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let ended = tokio::time::timeout(Duration::from_secs(20), future).await;
    ended.unwrap_or_else(|_| panic!("the server never {what}"))
}

/// All that the server sends before it closes the connection.
async fn until_closed(mut client: impl AsyncReadExt + Unpin) -> String {
    let mut bytes = Vec::new();
    // Closing with input unread resets the connection, which is an error here.
    _ = soon("closed the connection", client.read_to_end(&mut bytes)).await;
    String::from_utf8(bytes).unwrap()
}

/// What is logged on this thread, which also runs the test's server.
struct Log {
    text: watch::Receiver<String>,
    _subscribed: DefaultGuard,
}

struct LogWriter(watch::Sender<String>);

impl io::Write for LogWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0
            .send_modify(|text| text.push_str(&String::from_utf8_lossy(bytes)));
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Log {
    fn start() -> Self {
        let (sender, text) = watch::channel(String::new());
        let subscriber = tracing_subscriber::fmt().with_writer(move || LogWriter(sender.clone()));
        let _subscribed = tracing::subscriber::set_default(subscriber.finish());
        Self { text, _subscribed }
    }

    async fn until(&mut self, words: &str) {
        let logged = self.text.wait_for(|text| text.contains(words));
        soon(&format!("logged `{words}`"), logged).await.unwrap();
    }
}

#[tokio::test]
async fn silent_and_idle_connections_are_closed() {
    let server = Server::with_limits(
        10,
        Limits {
            idle_ms: BRIEF,
            ..LOOSE
        },
    )
    .await;
    assert!(
        until_closed(send(&server, HEALTH).await)
            .await
            .ends_with("ok")
    );
    for text in ["", "POST /search HTTP/1.1\r\nHo"] {
        assert_eq!(until_closed(send(&server, text).await).await, "");
    }
}

#[tokio::test]
async fn a_slow_search_is_not_taken_for_an_idle_connection() {
    let limits = Limits {
        idle_ms: BRIEF,
        body_ms: BRIEF,
        deadline_ms: 3 * BRIEF,
        ..LOOSE
    };
    let server = Server::with_limits(10, limits).await;
    assert!(
        until_closed(send(&server, LAST_HEALTH).await)
            .await
            .ends_with("ok")
    );
    let _hold = server.simulator.hold_all();
    assert_eq!(server.search().await.unwrap().0, 504);
}

#[tokio::test]
async fn a_client_that_never_reads_is_closed() {
    let server = Server::with_limits(
        10,
        Limits {
            idle_ms: BRIEF,
            ..LOOSE
        },
    )
    .await;
    let mut client = send(&server, "").await;
    let requests = "GET /metrics HTTP/1.1\r\nHost: test\r\n\r\n".repeat(100);
    let flood = async { while client.write_all(requests.as_bytes()).await.is_ok() {} };
    soon("closed the connection", flood).await;
}

#[tokio::test]
async fn a_stalled_body_gets_a_408() {
    let server = Server::with_limits(
        10,
        Limits {
            body_ms: BRIEF,
            ..LOOSE
        },
    )
    .await;
    let answer = until_closed(send(&server, &partial_search(100, 10)).await).await;
    assert!(
        answer.starts_with("HTTP/1.1 408") && answer.contains("the body took over 100ms"),
        "{answer}"
    );
    server
        .until_metric("search_requests_total{status=\"408\"} 1")
        .await;
}

#[tokio::test]
async fn a_trickle_does_not_put_off_the_timeout_of_a_body() {
    let server = Server::with_limits(
        10,
        Limits {
            body_ms: BRIEF,
            ..LOOSE
        },
    )
    .await;
    let (reader, mut writer) = send(&server, &partial_search(1 << 20, 0))
        .await
        .into_split();
    tokio::spawn(async move {
        let mut pace = tokio::time::interval(Duration::from_millis(5));
        while writer.write_all(b" ").await.is_ok() {
            pace.tick().await;
        }
    });
    assert!(until_closed(reader).await.starts_with("HTTP/1.1 408"));
}

#[tokio::test]
async fn only_a_few_large_bodies_are_held_and_searches_go_on() {
    const EXTRA: usize = 5;
    let server = Server::with_limits(10, LOOSE).await;
    let mut stalled = FuturesUnordered::new();
    for _ in 0..MOST_LARGE_BODIES + EXTRA {
        stalled.push(until_closed(
            send(&server, &partial_search(1 << 20, 40_000)).await,
        ));
    }
    for _ in 0..EXTRA {
        let answer = stalled.next().await.unwrap();
        assert!(
            answer.starts_with("HTTP/1.1 503") && answer.contains("large bodies"),
            "{answer}"
        );
    }
    assert_eq!(server.search().await.unwrap().0, 200);

    // Their places come back when they leave.
    drop(stalled);
    let padded = format!(r#"{{"vector": [1, 1, 1, 1, 1, 1]}}{}"#, " ".repeat(20_000));
    let served = async { while server.post(&padded).await.unwrap().0 != 200 {} };
    soon("took a large body again", served).await;
}

#[tokio::test]
async fn connections_past_the_limit_wait_their_turn() {
    let mut log = Log::start();
    let server = Server::with_limits(
        10,
        Limits {
            connections: 1,
            ..LOOSE
        },
    )
    .await;
    let first = send(&server, "").await;
    let second = send(&server, LAST_HEALTH).await;
    log.until("new connections wait").await;
    assert!(second.try_read(&mut [0]).is_err());
    drop(first);
    assert!(until_closed(second).await.ends_with("ok"));
}

#[cfg(unix)]
#[tokio::test]
async fn running_out_of_files_is_logged_and_survived() {
    use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

    // The limit applies to the whole process, so the test runs again in one of its own.
    const CHILD: &str = "SEARCH_SERVER_TEST_CHILD";
    if std::env::var_os(CHILD).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child
            .arg("running_out_of_files")
            .env(CHILD, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }

    let mut log = Log::start();
    let server = Server::with_limits(10, LOOSE).await;
    assert!(
        until_closed(send(&server, LAST_HEALTH).await)
            .await
            .ends_with("ok")
    );
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    let usual = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: Some(0),
            ..usual
        },
    )
    .unwrap();
    let mut client = socket.connect(address(&server)).await.unwrap();
    client.write_all(LAST_HEALTH.as_bytes()).await.unwrap();
    log.until("Too many open files").await;

    setrlimit(Resource::Nofile, usual).unwrap();
    assert!(until_closed(client).await.ends_with("ok"));
}
