//! The real NCCL, loaded at run time.
//!
//! cudarc's bindings are not used, as they do not look for `libnccl.so.2`, and panic if they find
//! no library.

use std::ffi::{CStr, c_char};
use std::sync::{LazyLock, OnceLock};
use std::time::Duration;

use libloading::Library;

use super::exit::{self, Call};
use crate::driver::nccl::{Exchange, IdBytes, Pattern, Rank};
use crate::driver::{Address, StreamRef};
use crate::{Error, ErrorKind, Result};

/// The oldest version that is accepted, 2.23.0. Earlier versions connect inside a collective's call
/// even on a non-blocking communicator, so nothing could abort a call whose peer never comes.
const OLDEST: i32 = 22_300;

/// The warning that `load_kernels` provokes, which explains no later error.
static EXPECTED_WARNING: OnceLock<String> = OnceLock::new();
/// `ncclInProgress`.
const IN_PROGRESS: u32 = 7;

#[repr(C)]
struct Id(IdBytes);

/// The first form of `ncclConfig_t`, which later versions fill in with their defaults.
#[repr(C)]
struct Config {
    size: usize,
    magic: u32,
    version: u32,
    blocking: i32,
    padding: i32,
}

const NON_BLOCKING: Config = Config {
    size: size_of::<Config>(),
    magic: 0xcafe_beef,
    version: 21_400,
    blocking: 0,
    padding: i32::MIN,
};

/// An `ncclComm_t`.
type Comm = usize;
/// A `cudaStream_t`.
type Stream = usize;

/// Declares `Nccl`, a table with a pointer to each of these functions, and the code that fills it.
macro_rules! functions {
    ($($field:ident = $name:ident($($parameter:ty),*) -> $output:ty;)*) => {
        struct Nccl {
            $($field: unsafe extern "C" fn($($parameter),*) -> $output,)*
            _library: Library,
        }

        impl Nccl {
            /// # Safety
            ///
            /// The library is NCCL 2.
            unsafe fn find(library: Library) -> Result<Self, libloading::Error> {
                // SAFETY: these are the functions' signatures, and the library is kept with them.
                unsafe {
                    Ok(Self {
                        $($field: *library.get(stringify!($name))?,)*
                        _library: library,
                    })
                }
            }
        }
    };
}

functions! {
    version = ncclGetVersion(&mut i32) -> u32;
    error_string = ncclGetErrorString(u32) -> *const c_char;
    last_error = ncclGetLastError(Comm) -> *const c_char;
    new_id = ncclGetUniqueId(&mut Id) -> u32;
    join = ncclCommInitRankConfig(*mut Comm, i32, Id, i32, &mut Config) -> u32;
    status = ncclCommGetAsyncError(Comm, &mut u32) -> u32;
    finalize = ncclCommFinalize(Comm) -> u32;
    destroy = ncclCommDestroy(Comm) -> u32;
    abort = ncclCommAbort(Comm) -> u32;
    group_start = ncclGroupStart() -> u32;
    group_end = ncclGroupEnd() -> u32;
    all_reduce = ncclAllReduce(Address, Address, usize, u32, u32, Comm, Stream) -> u32;
    broadcast = ncclBroadcast(Address, Address, usize, u32, i32, Comm, Stream) -> u32;
    reduce = ncclReduce(Address, Address, usize, u32, u32, i32, Comm, Stream) -> u32;
    all_gather = ncclAllGather(Address, Address, usize, u32, Comm, Stream) -> u32;
    reduce_scatter = ncclReduceScatter(Address, Address, usize, u32, u32, Comm, Stream) -> u32;
    send = ncclSend(Address, usize, u32, i32, Comm, Stream) -> u32;
    receive = ncclRecv(Address, usize, u32, i32, Comm, Stream) -> u32;
}

impl Nccl {
    fn get() -> Result<&'static Self> {
        static NCCL: LazyLock<Result<Nccl>> =
            LazyLock::new(|| exit::during(Call::Finite, || Nccl::load("libnccl.so.2")));
        NCCL.as_ref().map_err(Error::clone)
    }

    fn load(name: &str) -> Result<Self> {
        let unavailable = |why: String| {
            let message =
                format!("NCCL 2.23 or later is needed, as {name} on the library path: {why}");
            Error::new(ErrorKind::Unavailable, message)
        };
        // SAFETY: only NCCL 2 has all of these functions.
        let found = unsafe { Library::new(name).and_then(|it| Self::find(it)) };
        let nccl = found.map_err(|error| {
            let cause = std::error::Error::source(&error).unwrap_or(&error);
            unavailable(cause.to_string())
        })?;
        let mut version = 0;
        // SAFETY: it only writes the number.
        unsafe { (nccl.version)(&mut version) };
        require_version(version).map(|()| nccl).map_err(unavailable)
    }

    /// Turns NCCL's status into `true` for done, `false` for in progress, or an error that names
    /// `action`.
    fn check(&self, action: &str, code: u32) -> Result<bool> {
        if code == 0 || code == IN_PROGRESS {
            return Ok(code == 0);
        }
        // SAFETY: it gives a static string.
        let meaning = unsafe { CStr::from_ptr((self.error_string)(code)) }.to_string_lossy();
        let last = self.last_warning();
        let error = Error::new(
            ErrorKind::Aborted,
            format!("{action} failed with NCCL error {code}: {meaning}"),
        );
        if last.is_empty() || EXPECTED_WARNING.get() == Some(&last) {
            return Err(error);
        }
        Err(error.with_detail(format_args!("NCCL's last warning: {last}")))
    }

    fn last_warning(&self) -> String {
        // SAFETY: it gives a static string, and does not use its argument.
        unsafe { CStr::from_ptr((self.last_error)(0)) }
            .to_string_lossy()
            .into()
    }
}

fn require_version(version: i32) -> Result<(), String> {
    match version {
        OLDEST.. => Ok(()),
        _ => Err(format!("this is 2.{}", version / 100 % 100)),
    }
}

/// Fails if `NCCL_COMM_BLOCKING` is set to 1, as that overrides a communicator's own non-blocking
/// setting.
fn refuse_blocking() -> Result<()> {
    if std::env::var("NCCL_COMM_BLOCKING").is_ok_and(|value| value.trim().parse() == Ok(1)) {
        let message = "NCCL_COMM_BLOCKING is 1, so no deadline could end a collective whose peer never \
                       comes; unset it, here and in nccl.conf";
        return Err(Error::new(ErrorKind::Unavailable, message));
    }
    Ok(())
}

/// Makes NCCL load its kernels into the current context.
///
/// NCCL has no call for this, and a real join also waits for its peers. But a join loads the
/// kernels before it reads its id, so a join with an empty id loads them and then fails at once.
pub(super) fn load_kernels() -> Result<()> {
    let nccl = Nccl::get()?;
    if let Ok(mut rank) = start_join(nccl, &[0; 128], 1, 2) {
        while rank.is_ready().is_ok_and(|is_ready| !is_ready) {
            std::thread::sleep(Duration::from_micros(200));
        }
        _ = rank.abort();
    }
    EXPECTED_WARNING.get_or_init(|| nccl.last_warning());
    Ok(())
}

pub(super) fn open() -> Result<()> {
    Nccl::get().and_then(|_| refuse_blocking())
}

pub(super) fn new_id() -> Result<IdBytes> {
    let nccl = Nccl::get()?;
    let mut id = Id([0; 128]);
    // SAFETY: it only writes the id.
    nccl.check("making an id", unsafe { (nccl.new_id)(&mut id) })?;
    Ok(id.0)
}

/// Starts to join a communicator. `rank` and `ranks` must fit in an `i32`.
///
/// The settings are checked again here, because by now `load_kernels` has made NCCL put those of
/// its configuration files into the environment.
pub(super) fn join(id: &IdBytes, rank: usize, ranks: usize) -> Result<Box<dyn Rank>> {
    refuse_blocking()?;
    start_join(Nccl::get()?, id, rank, ranks)
}

fn start_join(
    nccl: &'static Nccl,
    id: &IdBytes,
    rank: usize,
    ranks: usize,
) -> Result<Box<dyn Rank>> {
    let mut joined = Box::new(Joined { nccl, comm: 0 });
    // SAFETY: the handle has a place that lasts as long as the communicator.
    let code = unsafe {
        (nccl.join)(
            &raw mut joined.comm,
            ranks as i32,
            Id(*id),
            rank as i32,
            &mut { NON_BLOCKING },
        )
    };
    match nccl.check("joining", code) {
        Ok(_) => Ok(joined),
        Err(error) => joined.abort().and(Err(error)),
    }
}

/// One rank of a real communicator.
struct Joined {
    nccl: &'static Nccl,
    /// A live communicator, or null if joining failed at once.
    comm: Comm,
}

impl Joined {
    /// Makes NCCL's call for one exchange, and returns its status.
    ///
    /// # Safety
    ///
    /// As for `Rank::issue`.
    unsafe fn call(&self, exchange: &Exchange, on: Stream) -> u32 {
        let Self { nccl, comm } = *self;
        let from = exchange.from.start;
        let to = exchange.to.start;
        let count = exchange.count;
        let kind = exchange.element.code;
        // SAFETY: the caller's promise.
        unsafe {
            match exchange.pattern {
                Pattern::AllReduce(how) => {
                    (nccl.all_reduce)(from, to, count, kind, how as u32, comm, on)
                }
                Pattern::Broadcast(root) => {
                    (nccl.broadcast)(from, to, count, kind, root as i32, comm, on)
                }
                Pattern::Reduce(how, root) => {
                    (nccl.reduce)(from, to, count, kind, how as u32, root as i32, comm, on)
                }
                Pattern::AllGather => (nccl.all_gather)(from, to, count, kind, comm, on),
                Pattern::ReduceScatter(how) => {
                    (nccl.reduce_scatter)(from, to, count, kind, how as u32, comm, on)
                }
                Pattern::Send(peer) => (nccl.send)(from, count, kind, peer as i32, comm, on),
                Pattern::Receive(peer) => (nccl.receive)(to, count, kind, peer as i32, comm, on),
            }
        }
    }
}

impl Rank for Joined {
    fn is_ready(&mut self) -> Result<bool> {
        let mut status = 0;
        // SAFETY: the communicator is live.
        let code = unsafe { (self.nccl.status)(self.comm, &mut status) };
        self.nccl
            .check("the communicator", if code == 0 { status } else { code })
    }

    unsafe fn issue(&mut self, group: &[Exchange], stream: StreamRef<'_>) -> Result<()> {
        let check = |code| self.nccl.check("a collective", code).map(drop);
        // SAFETY: the caller's promise. The group ends on this thread, whatever its calls say.
        unsafe {
            check((self.nccl.group_start)())?;
            let called = group
                .iter()
                .try_for_each(|exchange| check(self.call(exchange, stream.raw())));
            called.and(check((self.nccl.group_end)()))
        }
    }

    fn finalize(&mut self) -> Result<()> {
        // SAFETY: the communicator is live.
        let code = unsafe { (self.nccl.finalize)(self.comm) };
        self.nccl.check("closing", code).map(drop)
    }

    fn destroy(self: Box<Self>) -> Result<()> {
        // SAFETY: this is the communicator's last use.
        let code = unsafe { (self.nccl.destroy)(self.comm) };
        self.nccl.check("closing", code).map(drop)
    }

    fn abort(self: Box<Self>) -> Result<()> {
        // SAFETY: this is the communicator's last use, and NCCL ignores a null one.
        let code = unsafe { (self.nccl.abort)(self.comm) };
        self.nccl.check("aborting", code).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_that_connect_inside_a_call_are_refused() {
        assert_eq!(require_version(22_203).unwrap_err(), "this is 2.22");
        assert!(require_version(22_304).is_ok());
    }

    #[test]
    fn a_library_that_is_missing_or_lacks_a_function_is_unavailable() {
        for name in ["libnccl-of-no-one.so.2", "libc.so.6"] {
            let error = Nccl::load(name).err().unwrap();
            assert!(error.kind() == ErrorKind::Unavailable && error.to_string().contains(name));
        }
    }
}
