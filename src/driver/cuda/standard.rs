//! The standard headers, which nvcc takes from the host's compiler and NVRTC lacks.
//!
//! nvcc also includes several of them in every file. Doing that here would slow each compile, and
//! clash with sources that define the same names for NVRTC's sake. So a header is put in front only
//! once NVRTC has missed something that it has.

use std::path::Path;

/// Returns each header of `standard.h`: the names that it can be included by, and its text.
fn all() -> impl Iterator<Item = (Vec<&'static str>, &'static str)> {
    let sections = include_str!("standard.h").split("\n//// ").skip(1);
    let sections = sections.filter_map(|section| section.split_once('\n'));
    sections.map(|(names, text)| (names.split_whitespace().collect(), text))
}

/// Returns the name and text of each built-in header that the include folders in `options` lack.
/// NVRTC prefers a header that it is handed, so passing the others would hide the installed ones.
pub(super) fn headers(options: &[String]) -> Vec<(&'static str, String)> {
    let folders: Vec<_> = include_paths(options).collect();
    let is_installed = |name: &str| {
        // The C library's own headers are for the host only.
        let is_usable =
            |folder: &Path| name.starts_with("cuda") || !folder.join("features.h").exists();
        (folders.iter()).any(|folder| folder.join(name).is_file() && is_usable(folder))
    };
    let mut headers = Vec::new();
    for (names, text) in all() {
        let needs_libcudacxx = text.contains("<cuda/std/") && !text.contains("__has_include");
        if needs_libcudacxx && !is_installed("cuda/std/limits") {
            continue;
        }
        let guard = format!("__CUDA_AWAIT_{}", names[0].replace(['.', '/'], "_"));
        // Warning 47 is for a macro that is defined anew.
        let text = format!(
            "#ifndef {guard}\n#define {guard}\n#pragma nv_diagnostic push\n\
             #pragma nv_diag_suppress 47\n{text}\n#pragma nv_diagnostic pop\n#endif\n"
        );
        let missing = names.into_iter().filter(|name| !is_installed(name));
        headers.extend(missing.map(|name| (name, text.clone())));
    }
    headers
}

/// Returns the folders that `-I` and `--include-path` options name, in any of their spellings.
fn include_paths(options: &[String]) -> impl Iterator<Item = &Path> {
    options.iter().enumerate().filter_map(|(index, option)| {
        let mut names = ["-I", "--include-path"].into_iter();
        let value = names.find_map(|name| option.trim().strip_prefix(name))?;
        match value.trim_start_matches([' ', '=']) {
            "" => options.get(index + 1).map(Path::new),
            folder => Some(Path::new(folder)),
        }
    })
}

/// The options that may mend the errors in the compiler's `log`.
pub(super) fn remedies(log: &str) -> impl Iterator<Item = String> {
    // NVRTC refuses any host function, even one that is only declared, as those of cuda.h are.
    let has_host_code = log.contains("-default-device");
    let launches = log.contains("required runtime APIs are not declared");
    let headers = wanted_by(log).chain(launches.then_some("cuda_await/launch.h"));
    let includes = headers.map(|header| format!("--pre-include={header}"));
    // Sources that were written for NVRTC, and two of CUDA's headers, define the 64-bit integers as
    // `long long`. An error that names one of these types is a clash with that definition.
    let wants_long_long = [
        "__nvcc_int64_t",
        "__nvcc_uint64_t",
        "__nvcc_intptr_t",
        "__nvcc_uintptr_t",
    ]
    .iter()
    .any(|name| log.contains(name));
    let flags = [
        (has_host_code, "-default-device"),
        (wants_long_long, "-D__CUDA_AWAIT_LONG_LONG"),
    ];
    includes.chain(
        flags
            .into_iter()
            .filter(|flag| flag.0)
            .map(|flag| flag.1.into()),
    )
}

/// The headers that have what `log` says is missing.
fn wanted_by(log: &str) -> impl Iterator<Item = &'static str> {
    let quoted_after = |words| {
        let rests = log.split(words).skip(1);
        rests.filter_map(|rest| rest.split('"').nth(1))
    };
    let undefined = quoted_after("error: identifier ");
    let ambiguous = quoted_after("more than one instance of overloaded function ");
    let global = quoted_after("the global scope has no ");
    let plain = undefined.chain(ambiguous).chain(global);
    let of_std = quoted_after("namespace \"std\" has no member ");
    // libcu++ has too many names to list, and this header brings those that nvcc's do.
    let of_std = of_std.map(|name| header_with(name, "namespace std").unwrap_or("utility"));
    (plain.filter_map(|name| header_with(name, ""))).chain(of_std)
}

/// The first header with `name` in its code, of those that contain `scope`.
fn header_with(name: &str, scope: &str) -> Option<&'static str> {
    let has_name = |line: &str| {
        let mut words = line.split(|c: char| !c.is_alphanumeric() && c != '_');
        !line.starts_with("//") && !line.contains("include") && words.any(|word| word == name)
    };
    let (names, _) = all().find(|(_, text)| text.contains(scope) && text.lines().any(has_name))?;
    Some(names[0])
}
