//! The crate's error type, and the translation of the driver's error codes into it.

use std::fmt;
use std::sync::Arc;

/// A result whose error is [`Error`] unless stated otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The error type of this crate's operations.
///
/// Match on its [`kind`](Self::kind) to decide what to do next. Its message is complete by itself:
/// it says what went wrong, what was being done, and often what to do about it.
///
/// An `Error` may wrap another library's error, such as an `io::Error`, which
/// [`downcast_ref`](Self::downcast_ref) finds. If the crate has added context to the wrapped error,
/// `source` returns it too.
///
/// Cloning is cheap, so that one fault can be reported to every waiter.
///
/// # Examples
///
/// ```
/// use cuda_await::{Error, ErrorKind};
///
/// fn http_status(error: &Error) -> u16 {
///     match error.kind() {
///         ErrorKind::InvalidInput => 400,
///         ErrorKind::Full | ErrorKind::OutOfMemory | ErrorKind::Shutdown => 503,
///         _ => 500,
///     }
/// }
/// assert_eq!(http_status(&Error::other("no such model")), 500);
/// ```
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    /// The `CUresult`, if the error came from the driver.
    code: Option<u32>,
    content: Content,
}

/// One link in a chain of errors. The chain ends with the original cause.
enum Content {
    /// The original error: a [`Message`] of ours, or another library's error.
    Cause(Box<dyn std::error::Error + Send + Sync>),
    /// An earlier error with context added. `message` includes the earlier error's whole message.
    Context { message: String, earlier: Error },
}

/// An error in the crate's own words.
#[derive(Debug)]
struct Message(String);

impl fmt::Display for Message {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Message {}

/// The class of an [`Error`], for deciding what to do next.
///
/// Two kinds are permanent: after [`Faulted`](Self::Faulted) or [`Shutdown`](Self::Shutdown), the
/// `Gpu` takes no more work. See [`Error`] for an example.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request was wrong and was rejected. The `Gpu` is still usable.
    InvalidInput,
    /// The driver, the device, NVRTC or NCCL is missing, or the simulator cannot do this.
    Unavailable,
    /// PTX or CUDA C did not compile. The message holds the compiler's log.
    Compile,
    /// There is no room for more work right now. Trying again later may succeed.
    Full,
    /// The call would have to wait, and cannot. Usually, work in flight is using the buffer. A call
    /// that would wait for the `Gpu` inside its own [`exclusive`](crate::Gpu::exclusive) closure
    /// also fails with this.
    Busy,
    /// Device or host memory ran out, or an allocation did not fit in its [`Grant`](crate::Grant).
    OutOfMemory,
    /// The CUDA context is dead. Only a new process can use the device again.
    Faulted,
    /// The `Gpu` was shut down.
    Shutdown,
    /// The driver refused a call for another reason; see [`Error::driver_code`].
    Driver,
    /// An error of your own, from [`Error::other`], or an error of the operating system.
    Other,
    /// The work was [asked to stop](crate::GpuFuture::stop), and may be incomplete.
    Stopped,
    /// An NCCL communicator has failed or was aborted. The `Gpu` is still usable.
    Aborted,
}

impl Error {
    /// Wraps an error of your own, so that a closure can return it.
    ///
    /// The result has the kind [`Other`](ErrorKind::Other), and
    /// [`downcast_ref`](Self::downcast_ref) finds the original.
    ///
    /// # Examples
    ///
    /// ```
    /// use cuda_await::{Error, ErrorKind};
    ///
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
    /// let work = gpu.run(|s| {
    ///     let len = "many".parse().map_err(Error::other)?;
    ///     s.alloc_zeroed::<f32>(len)
    /// });
    /// assert_eq!(work.await.unwrap_err().kind(), ErrorKind::Other);
    /// # Ok(()) }
    /// ```
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::from_parts(ErrorKind::Other, None, error.into())
    }

    /// Returns the class of this error.
    ///
    /// See [`Error`] for an example.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the CUDA error code, a `CUresult`, if the error has one.
    ///
    /// # Examples
    ///
    /// ```
    /// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
    /// # let simulator = cuda_await::sim::Simulator::new();
    /// # let gpu = cuda_await::Gpu::simulated(&simulator).await?;
    /// simulator.set_memory(1 << 20);
    /// let error = gpu.run(|s| s.alloc_zeroed::<u8>(2 << 20)).await.unwrap_err();
    /// assert_eq!(error.driver_code(), Some(2)); // CUDA_ERROR_OUT_OF_MEMORY
    /// # Ok(()) }
    /// ```
    pub fn driver_code(&self) -> Option<u32> {
        self.0.code
    }

    /// Returns the error that this one wraps, if it is an `E`.
    ///
    /// It finds an error that was given to [`Error::other`], and the `io::Error` of a failed file
    /// transfer.
    ///
    /// # Examples
    ///
    /// ```
    /// use std::io;
    ///
    /// let error = cuda_await::Error::other(io::Error::from(io::ErrorKind::NotFound));
    /// let original = error.downcast_ref::<io::Error>().unwrap();
    /// assert_eq!(original.kind(), io::ErrorKind::NotFound);
    /// ```
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        match &self.0.content {
            Content::Cause(cause) => cause.downcast_ref(),
            Content::Context { earlier, .. } => earlier.downcast_ref(),
        }
    }

    /// Converts an error that a user's closure returned. One of our own `Error`s is passed through
    /// with its kind, and any other is wrapped as by `other`.
    pub(crate) fn from_users(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        error
            .into()
            .downcast()
            .map_or_else(Self::other, |ours| *ours)
    }

    fn from_parts(
        kind: ErrorKind,
        code: Option<u32>,
        cause: Box<dyn std::error::Error + Send + Sync>,
    ) -> Self {
        let content = Content::Cause(cause);
        Self(Arc::new(Details {
            kind,
            code,
            content,
        }))
    }

    /// Wraps this error in one with another kind and message. The driver's code is kept.
    fn reworded(self, kind: ErrorKind, message: String) -> Self {
        let code = self.0.code;
        let content = Content::Context {
            message,
            earlier: self,
        };
        Self(Arc::new(Details {
            kind,
            code,
            content,
        }))
    }

    /// Returns the other library's error at the end of the chain, if there is one. A [`Message`] of
    /// ours does not count, as every later link already repeats its text.
    fn wrapped(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0.content {
            Content::Cause(cause) => (!cause.is::<Message>()).then_some(&**cause as _),
            Content::Context { earlier, .. } => earlier.wrapped(),
        }
    }

    #[cold]
    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self::from_parts(kind, None, Box::new(Message(message.into())))
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Fails unless a setting is from 1 to `most`.
    pub(crate) fn require_at_most(setting: &str, value: usize, most: usize) -> Result<()> {
        if (1..=most).contains(&value) {
            return Ok(());
        }
        let message = format!("{setting} must be from 1 to {most}, not {value}");
        Err(Self::invalid(message))
    }

    /// Makes the error for a driver function, named by `call`, that returned `code`.
    #[cold]
    pub(crate) fn driver(call: &str, code: u32) -> Self {
        let (kind, meaning) = explain(code);
        let message = format!("{call} failed with CUDA error {code}: {meaning}");
        Self::from_parts(kind, Some(code), Box::new(Message(message)))
    }

    /// Puts what was being done in front of the message, as in "loading a module: ...".
    pub(crate) fn during(self, action: impl fmt::Display) -> Self {
        let (kind, message) = (self.kind(), format!("{action}: {self}"));
        self.reworded(kind, message)
    }

    /// Appends a log or an explanation to the message, on a new line.
    pub(crate) fn with_detail(self, detail: impl fmt::Display) -> Self {
        let (kind, message) = (self.kind(), format!("{self}\n{detail}"));
        self.reworded(kind, message)
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        let message = self.to_string();
        self.reworded(kind, message)
    }
}

/// The `CUresult`s that the crate tests for, or reports without the driver having returned them.
pub(crate) mod code {
    pub(crate) const INVALID_VALUE: u32 = 1;
    pub(crate) const OUT_OF_MEMORY: u32 = 2;
    pub(crate) const INVALID_HANDLE: u32 = 400;
    pub(crate) const NOT_FOUND: u32 = 500;
    pub(crate) const NOT_READY: u32 = 600;
    pub(crate) const NOT_SUPPORTED: u32 = 801;
}

/// Returns the kind of a `CUresult`, and a description of it.
///
/// The descriptions are our own because `cuGetErrorString` needs the driver, and a missing driver
/// may be the very error.
fn explain(code: u32) -> (ErrorKind, &'static str) {
    use ErrorKind::{Compile, Driver, Faulted, InvalidInput, OutOfMemory, Unavailable};
    match code {
        1 => (InvalidInput, "an argument is out of range"),
        2 => (OutOfMemory, "out of memory; drop buffers or ask for less"),
        4 => (Driver, "the driver is shutting down"),
        34 => (Unavailable, "the loaded libcuda is only a stub for linking"),
        35 | 803 | 804 => (Unavailable, "the driver is too old or mismatched"),
        46 => (Unavailable, "the device is in exclusive use"),
        100 => (Unavailable, "there is no CUDA device"),
        101 => (Unavailable, "there is no such device"),
        200 | 300 => (Compile, "the module image is not valid"),
        209 => (Compile, "the image has no code for this device; ship PTX"),
        218 => (Compile, "the PTX is not valid"),
        221 | 223 => (
            Unavailable,
            "the driver's PTX compiler is missing or switched off; load a cubin",
        ),
        222 => (Compile, "the PTX is newer than the driver"),
        201 | 400 => (InvalidInput, "a handle is invalid or of another context"),
        500 => (InvalidInput, "the name was not found"),
        701 => (
            InvalidInput,
            "the block needs too many registers or threads",
        ),
        720 => (
            InvalidInput,
            "the cooperative grid does not fit on the device",
        ),
        912 => (
            InvalidInput,
            "the kernel cannot run in clusters of this size",
        ),
        801 => (Unavailable, "the device does not support this"),
        900..=908 => (InvalidInput, "not allowed during a graph capture"),
        700 => (
            Faulted,
            "a kernel used an illegal address; restart the process",
        ),
        702 => (
            Faulted,
            "a kernel ran past the watchdog; restart the process",
        ),
        710 => (Faulted, "an assert in a kernel failed; restart the process"),
        716 => (
            Faulted,
            "a kernel used a misaligned address; restart the process",
        ),
        709 => (Faulted, "the context was destroyed"),
        214 | 220 | 226 | 714..=719 | 721 | 810 | 911 => {
            (Faulted, "the device faulted; restart the process")
        }
        _ => (Driver, "see CUresult in the CUDA driver API"),
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0.content {
            Content::Cause(cause) => cause.fmt(f),
            Content::Context { message, .. } => f.write_str(message),
        }
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        match &self.0.content {
            Content::Cause(cause) => cause.source(),
            Content::Context { earlier, .. } => earlier.wrapped(),
        }
    }
}

/// The error of a call that took ownership of a value, together with that value.
///
/// The caller can try again with the value, or use it for something else. `?` converts a `Refused`
/// into a plain [`Error`], and drops the value.
///
/// # Examples
///
/// ```
/// # #[tokio::main] async fn main() -> cuda_await::Result<()> {
/// # let gpu = cuda_await::Gpu::simulated(&Default::default()).await?;
/// # let queue = gpu.queue().await?;
/// let mut too_short = queue.alloc_zeroed::<u8>(2).await?;
/// let refused = queue.upload_owned_into(vec![1_u8, 2, 3], &mut too_short).await.unwrap_err();
/// assert_eq!(refused.error.kind(), cuda_await::ErrorKind::InvalidInput);
/// assert_eq!(refused.value, [1, 2, 3]);
/// # Ok(()) }
/// ```
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the call failed.
    pub error: Error,
    /// The value that the call was given.
    pub value: T,
}

impl<T> Refused<T> {
    pub(crate) fn new(error: Error, value: T) -> Self {
        Self { error, value }
    }
}

impl<T> fmt::Display for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<T> fmt::Debug for Refused<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<T> std::error::Error for Refused<T> {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.error.source()
    }
}

impl<T> From<Refused<T>> for Error {
    fn from(refused: Refused<T>) -> Self {
        refused.error
    }
}

#[cfg(test)]
mod tests {
    use std::error::Error as _;
    use std::io;

    use super::*;

    #[test]
    fn context_keeps_the_cause() {
        let error = Error::other(io::Error::from(io::ErrorKind::NotFound));
        let error = error
            .during("reading")
            .with_detail("a log")
            .with_kind(ErrorKind::Aborted)
            .during("loading");
        assert_eq!(
            error.to_string(),
            "loading: reading: entity not found\na log"
        );
        let source = error
            .source()
            .and_then(|source| source.downcast_ref::<io::Error>());
        assert_eq!(source.map(io::Error::kind), Some(io::ErrorKind::NotFound));
        assert!(error.downcast_ref::<io::Error>().is_some());
        assert!(Refused::new(error, ()).source().is_some());
        assert!(
            Error::invalid("our own words")
                .during("loading")
                .source()
                .is_none()
        );
    }
}
