//! Sets `cfg(daemons)` where the daemons are both wanted and able to run, and links the guest agent
//! statically.

use std::{env, error::Error, fs, path::Path, process::Command};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Each shared library that Rust's standard library names, and a linker script to put in its place.
const STATIC_SUBSTITUTES: &[(&str, &str)] = &[
    ("libc.so", "GROUP(-l:libc.a -l:libgcc_eh.a -l:libgcc.a)"),
    ("libgcc_s.so", "INPUT(-l:libgcc_eh.a)"),
    ("libdl.so", "INPUT(-l:libdl.a)"),
    ("libm.so", "INPUT(-l:libm.a)"),
    ("libpthread.so", "INPUT(-l:libpthread.a)"),
    ("librt.so", "INPUT(-l:librt.a)"),
    ("libutil.so", "INPUT(-l:libutil.a)"),
];

fn main() -> Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(daemons)");
    if env::var("CARGO_CFG_TARGET_OS")? != "linux" || !cfg!(feature = "daemons") {
        return Ok(());
    }
    println!("cargo::rustc-cfg=daemons");
    // Guests are x86-64 only, and a musl target is static already.
    if env::var("TARGET")? == "x86_64-unknown-linux-gnu" {
        link_agent_statically()?;
    }
    Ok(())
}

/// The agent runs in any image, so it cannot count on finding a C library there.
///
/// The usual ways are a musl target or `crt-static`. Both apply to a whole build, and both need a
/// flag that `cargo install --git` does not take from the repository. A build script can only append
/// linker arguments, after rustc has asked for shared libraries by name. So the linker is given a
/// folder to search first, in which each of those names leads to the static archive.
fn link_agent_statically() -> Result<()> {
    require_static_libc()?;
    let folder = Path::new(&env::var("OUT_DIR")?).join("static");
    fs::create_dir_all(&folder)?;
    for (library, script) in STATIC_SUBSTITUTES {
        fs::write(folder.join(library), script)?;
    }
    println!("cargo::rustc-link-arg-bin=paddock-guest=-L{}", folder.display());
    println!("cargo::rustc-link-arg-bin=paddock-guest=-static-pie");
    Ok(())
}

/// Debian's C compiler comes with the archive. Elsewhere, the linker would miss it only at the end.
fn require_static_libc() -> Result<()> {
    let linker = env::var("RUSTC_LINKER").unwrap_or_else(|_| "cc".to_owned());
    let found = Command::new(linker).arg("-print-file-name=libc.a").output()?.stdout;
    if !Path::new(String::from_utf8(found)?.trim()).is_absolute() {
        println!(
            "cargo::error=the guest agent needs libc.a, from libc6-dev or glibc-static. \
             For the client alone, give --no-default-features"
        );
    }
    Ok(())
}
