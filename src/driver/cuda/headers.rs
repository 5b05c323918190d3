//! Finding CUDA's headers, which NVRTC does not do by itself.

use std::path::{Path, PathBuf};

/// Where the toolkit and NVIDIA's wheels keep the headers, relative to the folder of libnvrtc. The
/// wheels for CUDA 12 each have a folder of their own.
const BESIDE_NVRTC: [&str; 4] = [
    "../include",
    "../../cuda_runtime/include",
    "../../cuda_nvcc/include",
    "../../cuda_cccl/include",
];

/// Returns the folders to search for headers. Those beside the loaded NVRTC come first, as they
/// match its version.
pub(super) fn folders() -> impl Iterator<Item = PathBuf> {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap_or_default();
    let mut paths = maps
        .lines()
        .filter_map(|line| Some(&line[line.find('/')?..]));
    let nvrtc = paths.find(|path| path.contains("/libnvrtc.so"));
    let beside = nvrtc.and_then(|path| Path::new(path).parent());
    let mut folders: Vec<_> = beside
        .iter()
        .flat_map(|nvrtc_folder| BESIDE_NVRTC.map(|to| nvrtc_folder.join(to)))
        .collect();
    let named = ["CUDA_HOME", "CUDA_PATH"]
        .into_iter()
        .filter_map(std::env::var_os);
    let toolkits = named.map(PathBuf::from).chain(["/usr/local/cuda".into()]);
    folders.extend(toolkits.map(|toolkit| toolkit.join("include")));
    // Debian's toolkit is among the system's headers, which are otherwise of no use to NVRTC.
    folders.extend(
        Path::new("/usr/include/cuda_fp16.h")
            .exists()
            .then(|| "/usr/include".into()),
    );
    // CUDA 13 keeps its C++ library a level down.
    folders
        .into_iter()
        .flat_map(|folder| [folder.join("cccl"), folder])
        .filter(|it| it.is_dir())
}
