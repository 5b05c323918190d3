//! The driver's log, which from CUDA 12.9 on says why a call was refused.

use std::sync::OnceLock;
use std::time::SystemTime;

pub(super) const VERSION: i32 = 12_090;
/// The driver keeps 100 lines of up to 256 bytes.
const LOG_BYTES: usize = 25_600;

/// A line that is older than this is taken to be from an earlier call. If this thread was delayed
/// for longer since its own call, the only harm is an error without its reason.
const FRESH_MILLIS: u64 = 20;
const MINUTE_MILLIS: u64 = 60_000;

/// `cuLogsDumpToMemory`.
pub(super) type Dump = unsafe extern "C" fn(*mut u32, *mut u8, &mut usize, u32) -> u32;

static DUMP: OnceLock<Dump> = OnceLock::new();

/// Stores the function that reads the log. Until then, [`reason`] finds nothing.
pub(super) fn open(dump: Dump) {
    DUMP.get_or_init(|| dump);
}

/// Why `function` has just failed with `code` on this thread, if the log says.
#[cold]
pub(super) fn reason(function: &str, code: u32) -> Option<String> {
    let now = SystemTime::UNIX_EPOCH.elapsed().ok()?.as_millis() as u64;
    let refusal = Refusal {
        function,
        code,
        thread: &this_thread()?,
        at: now % MINUTE_MILLIS,
    };
    let dump = DUMP.get()?;
    let mut log = vec![0; LOG_BYTES];
    let mut size = log.len();
    // SAFETY: the buffer has that size. With no iterator, the whole log is written.
    let dumped = unsafe { dump(std::ptr::null_mut(), log.as_mut_ptr(), &mut size, 0) };
    log.truncate(if dumped == 0 { size } else { 0 });
    refusal.reason_in(&String::from_utf8_lossy(&log))
}

/// What the log calls this thread.
#[cfg(unix)]
fn this_thread() -> Option<String> {
    // SAFETY: the call has no conditions.
    Some((unsafe { libc::pthread_self() } as usize).to_string())
}

#[cfg(not(unix))]
fn this_thread() -> Option<String> {
    None
}

/// A call that the driver has just refused. Not every such call writes to the log.
struct Refusal<'a> {
    function: &'a str,
    code: u32,
    thread: &'a str,
    /// The milliseconds since the start of the minute, which are the same in every time zone.
    at: u64,
}

impl Refusal<'_> {
    /// Finds the lines that this call wrote to `log`.
    ///
    /// A line is `[time][thread][CUDA][level] text`. A call's lines end with one that says what it
    /// is returning, and may be mixed with the lines of other threads.
    fn reason_in(&self, log: &str) -> Option<String> {
        let mut lines = log.lines().rev().filter_map(|line| {
            let (head, text) = line.split_once("] ")?;
            let mut fields = head.split("][");
            let time = fields.next()?;
            (fields.next()? == self.thread).then(|| (time, text.trim()))
        });
        let (time, end) = lines.next()?;
        let millis: u64 = time.rsplit(':').next()?.replace('.', "").parse().ok()?;
        let age = (self.at + MINUTE_MILLIS).checked_sub(millis)? % MINUTE_MILLIS;
        let is_ours = end.starts_with(&format!("Returning {} ", self.code))
            && end.contains(self.function.trim_end_matches("_v2"));
        if !is_ours || age > FRESH_MILLIS {
            return None;
        }
        let texts = lines.map(|(_, text)| text);
        let mut reasons: Vec<_> = texts
            .take_while(|text| !text.starts_with("Returning "))
            .collect();
        reasons.reverse();
        (!reasons.is_empty()).then(|| reasons.join("; "))
    }
}

#[cfg(test)]
mod tests {
    use super::Refusal;

    const LOG: &str = "\
[10:00:59.001][7][CUDA][E] an earlier reason
[10:00:59.001][7][CUDA][E] Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuMemAlloc
[10:00:59.998][7][CUDA][E] too many [blocks] here
[10:00:59.998][8][CUDA][E] another thread's reason
[10:00:59.998][7][CUDA][E] the limit is 8
[10:00:59.998][7][CUDA][E] Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuLaunchKernel
[10:00:59.999][8][CUDA][E] Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuLaunchKernel
";

    fn reason(function: &str, code: u32, thread: &str, at: u64) -> Option<String> {
        Refusal {
            function,
            code,
            thread,
            at,
        }
        .reason_in(LOG)
    }

    #[test]
    fn a_call_gets_only_its_own_lines() {
        let own = reason("cuLaunchKernel", 1, "7", 1);
        assert_eq!(own.unwrap(), "too many [blocks] here; the limit is 8");
    }

    #[test]
    fn a_call_that_logged_nothing_gets_no_earlier_reason() {
        assert_eq!(reason("cuMemAlloc_v2", 1, "7", 1), None);
        assert_eq!(reason("cuLaunchKernel", 400, "7", 1), None);
        assert_eq!(reason("cuLaunchKernel", 1, "9", 1), None);
        assert_eq!(reason("cuLaunchKernel", 1, "7", 500), None);
    }
}
