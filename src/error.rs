//! The crate's error type.

use std::fmt;
use std::sync::Arc;

/// A result whose error is [`Error`] unless stated otherwise.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What went wrong, what was being done, and what to do about it.
///
/// Its message stands alone. If the crate has added to an error of other code's, such as an `io::Error`,
/// then `source` gives that error, and [`downcast_ref`](Self::downcast_ref) finds it.
///
/// Cloning is cheap: one fault is reported to every waiter.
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
    code: Option<u32>,
    content: Content,
}

enum Content {
    /// The first error: a message of ours, or an error of other code's.
    Cause(Box<dyn std::error::Error + Send + Sync>),
    /// An earlier error, in words that add what was being done.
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
    /// Work in flight is using the buffer.
    Busy,
    /// Device or pinned memory ran out.
    OutOfMemory,
    /// The CUDA context is dead. Only a new process can use the device again.
    Faulted,
    /// The `Gpu` was shut down.
    Shutdown,
    /// The driver refused a call for another reason; see [`Error::driver_code`].
    Driver,
    /// The caller's own error, from [`Error::other`], or one of the operating system.
    Other,
    /// The work was [asked to stop](crate::GpuFuture::stop), and may be incomplete.
    Stopped,
    /// An NCCL communicator has failed or was aborted. The `Gpu` is still usable.
    Aborted,
}

impl Error {
    /// Wraps an error of your own, to carry it out of a closure.
    ///
    /// [`downcast_ref`](Self::downcast_ref) gets it back.
    pub fn other(error: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self::from_parts(ErrorKind::Other, None, error.into())
    }

    /// Returns the class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Returns the `CUresult` behind this error, if the driver reported it.
    pub fn driver_code(&self) -> Option<u32> {
        self.0.code
    }

    /// Returns the error given to [`Error::other`], if it is an `E`.
    pub fn downcast_ref<E: std::error::Error + 'static>(&self) -> Option<&E> {
        match &self.0.content {
            Content::Cause(cause) => cause.downcast_ref(),
            Content::Context { earlier, .. } => earlier.downcast_ref(),
        }
    }

    /// Like `other`, but an `Error` that a user's closure passed on stays what it was.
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

    /// The error of other code's that this one wraps, under any amount of context. A message of ours is
    /// no source, as each context already repeats it.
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

    /// The driver answered `call` with `code`.
    #[cold]
    pub(crate) fn driver(call: &str, code: u32) -> Self {
        let (kind, meaning) = explain(code);
        let message = format!("{call} failed with CUDA error {code}: {meaning}");
        Self::from_parts(kind, Some(code), Box::new(Message(message)))
    }

    /// Says what was being done.
    pub(crate) fn during(self, action: impl fmt::Display) -> Self {
        let (kind, message) = (self.kind(), format!("{action}: {self}"));
        self.reworded(kind, message)
    }

    /// Appends a log or an explanation.
    pub(crate) fn with_detail(self, detail: impl fmt::Display) -> Self {
        let (kind, message) = (self.kind(), format!("{self}\n{detail}"));
        self.reworded(kind, message)
    }

    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        let message = self.to_string();
        self.reworded(kind, message)
    }
}

/// The `CUresult`s that the crate acts on, or gives itself.
pub(crate) mod code {
    pub(crate) const INVALID_VALUE: u32 = 1;
    pub(crate) const OUT_OF_MEMORY: u32 = 2;
    pub(crate) const INVALID_HANDLE: u32 = 400;
    pub(crate) const NOT_FOUND: u32 = 500;
    pub(crate) const NOT_READY: u32 = 600;
    pub(crate) const NOT_SUPPORTED: u32 = 801;
}

/// Our own words for a `CUresult`. The driver's need the driver, which may be what is missing.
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

/// A call that failed, with the value that it was given.
///
/// `?` turns it into an [`Error`] and drops the value.
#[non_exhaustive]
pub struct Refused<T> {
    /// Why the call failed.
    pub error: Error,
    /// The value that it was given.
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
