//! Files that are opened with `O_DIRECT`.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use tempfile::NamedTempFile;

/// Makes a file with these `contents`, in the working folder, as the one for temporary files may be in memory.
///
/// Panics unless the file system refuses a read that is not aligned. A test would otherwise pass whatever
/// the crate does.
pub fn direct_file(contents: &[u8]) -> (NamedTempFile, File) {
    let path = NamedTempFile::new_in(".").unwrap();
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_DIRECT);
    let file = options
        .open(&path)
        .expect("this file system has no O_DIRECT");
    std::fs::write(&path, [0; 4096]).unwrap();
    assert!(
        file.read_at(&mut [0; 3], 1).is_err(),
        "this file system does not enforce O_DIRECT"
    );
    std::fs::write(&path, contents).unwrap();
    (path, file)
}
