//! Tells the build scripts of dependent crates where the device header is, and readies the manual
//! for rustdoc.

use std::path::Path;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    let package = env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=include={package}/include");

    let out = env::var_os("OUT_DIR").expect("cargo sets it");
    println!("cargo::rerun-if-changed=docs");
    for entry in fs::read_dir("docs")? {
        let entry = entry?;
        if entry
            .path()
            .extension()
            .is_some_and(|extension| extension == "md")
        {
            let page = with_rustdoc_links(&fs::read_to_string(entry.path())?);
            fs::write(Path::new(&out).join(entry.file_name()), page)?;
        }
    }
    Ok(())
}

/// A page links to other pages and to examples by their files, which rustdoc does not have. So a link
/// to a page becomes one to its module, and any other file is named in the text.
fn with_rustdoc_links(page: &str) -> String {
    let mut pieces = page.split("](");
    let mut text = pieces.next().unwrap_or_default().to_owned();
    for piece in pieces {
        let (target, rest) = piece.split_once(')').unwrap_or((piece, ""));
        let (file, anchor) = target.split_at(target.find('#').unwrap_or(target.len()));
        if let Some(module) = module_of(file) {
            text += &format!("]({module}{anchor}){rest}");
        } else if file.starts_with("../") || file.ends_with(".md") {
            text.remove(text.rfind('[').expect("a link has a label"));
            let path = file
                .strip_prefix("../")
                .map_or(format!("docs/{file}"), str::to_owned);
            text += &format!(" (`{path}`){rest}");
        } else {
            text += &format!("]({piece}");
        }
    }
    text
}

fn module_of(file: &str) -> Option<String> {
    match file
        .strip_suffix(".md")
        .filter(|page| !page.contains('/'))?
    {
        "architecture" | "performance" => None,
        "testing" => Some("crate::sim".to_owned()),
        page => Some(format!("crate::manual::{}", page.replace('-', "_"))),
    }
}
