//! The driver's log, which from CUDA 12.9 on says why a call was refused.

use std::sync::OnceLock;

use super::library::find;

const VERSION: i32 = 12_090;
/// The driver keeps 100 lines of up to 256 bytes.
const LOG_BYTES: usize = 25_600;

type Dump = unsafe extern "C" fn(*mut u32, *mut u8, &mut usize, u32) -> u32;

static DUMP: OnceLock<Dump> = OnceLock::new();

pub(super) fn open(driver_version: i32) {
    // SAFETY: that is the function's signature.
    let dump = unsafe { find(c"cuLogsDumpToMemory", driver_version.min(VERSION)) };
    if let Some(dump) = dump {
        DUMP.get_or_init(|| dump);
    }
}

/// Why `function` has just failed on this thread, if the log says.
#[cold]
pub(super) fn reason(function: &str) -> Option<String> {
    let dump = DUMP.get()?;
    let mut log = vec![0; LOG_BYTES];
    let mut size = log.len();
    // SAFETY: the buffer has that size. With no iterator, the whole log is written.
    let code = unsafe { dump(std::ptr::null_mut(), log.as_mut_ptr(), &mut size, 0) };
    log.truncate(if code == 0 { size } else { 0 });
    last_reason(&String::from_utf8_lossy(&log), function)
}

/// A line is `[time][thread][CUDA][level] text`. Those of a call end with one that says what it is
/// returning, and may be mixed with other threads'.
fn last_reason(log: &str, function: &str) -> Option<String> {
    let mut lines = log.lines().rev().filter_map(|line| {
        let (head, text) = line.split_once("] ")?;
        Some((head.split("][").nth(1)?, text.trim()))
    });
    let is_end = |text: &str| text.starts_with("Returning ");
    let name = function.trim_end_matches("_v2");
    let (thread, _) = lines.find(|(_, text)| is_end(text) && text.contains(name))?;
    let texts = lines.filter(|line| line.0 == thread).map(|line| line.1);
    let mut reasons: Vec<_> = texts.take_while(|text| !is_end(text)).collect();
    reasons.reverse();
    (!reasons.is_empty()).then(|| reasons.join("; "))
}

#[cfg(test)]
mod tests {
    use super::last_reason;

    #[test]
    fn a_call_gets_only_its_own_lines() {
        let log = "\
[10:00:00.001][7][CUDA][E] an earlier reason
[10:00:00.001][7][CUDA][E] Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuLaunchKernel
[10:00:00.002][7][CUDA][E] too many [blocks] here
[10:00:00.002][8][CUDA][E] another thread's reason
[10:00:00.002][7][CUDA][E] the limit is 8
[10:00:00.002][7][CUDA][E] Returning 1 (CUDA_ERROR_INVALID_VALUE) from cuLaunchKernel
[10:00:00.003][7][CUDA][E] Returning 2 (CUDA_ERROR_OUT_OF_MEMORY) from cuMemAlloc
";
        let reason = last_reason(log, "cuLaunchKernel");
        assert_eq!(reason.unwrap(), "too many [blocks] here; the limit is 8");
        assert_eq!(last_reason(log, "cuMemAlloc_v2"), None);
        assert_eq!(last_reason(log, "cuEventRecord"), None);
    }
}
