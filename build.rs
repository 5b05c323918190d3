//! Tells the build scripts of dependent crates where the device header is.

fn main() {
    let package = std::env::var("CARGO_MANIFEST_DIR").expect("cargo sets it");
    println!("cargo::metadata=include={package}/include");
    println!("cargo::rerun-if-changed=build.rs");
}
