//! Running a test in a process of its own.

use std::process::{Command, Output};

const CHILD: &str = "CUDA_AWAIT_TEST_CHILD";

/// What the parent asked for, if this is a child.
pub fn child_role() -> Option<String> {
    std::env::var(CHILD).ok()
}

/// The command that runs the test in which `marker` was written.
pub fn child(marker: impl Fn(), role: &str) -> Command {
    let path = std::any::type_name_of_val(&marker).replace("::{{closure}}", "");
    let name = path.split_once("::").unwrap().1;
    let mut command = Command::new(std::env::current_exe().unwrap());
    command
        .args([name, "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD, role);
    command
}

/// Runs again, in a child, the test in which `marker` was written.
pub fn run_child(marker: impl Fn(), role: &str) -> Output {
    let name = std::any::type_name_of_val(&marker);
    let mut command = child(marker, role);
    if role == "no-library-path" {
        command.env_remove("LD_LIBRARY_PATH");
    }
    // A role may name variables to set, by default to 1.
    for setting in role
        .split(' ')
        .filter(|word| word.starts_with("CUDA_") || word.starts_with("NCCL_"))
    {
        let (variable, value) = setting.split_once('=').unwrap_or((setting, "1"));
        command.env(variable, value);
    }
    let output = command.output().unwrap();
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && stdout.contains("running 1 test"),
        "{name} ({role}): {}\n{stdout}{stderr}",
        output.status
    );
    output
}

/// A fault kills a real GPU for its whole process. Returns `true` if the test has run in another.
pub async fn ran_apart(marker: impl Fn()) -> bool {
    let apart = super::on_gpu() && child_role().is_none();
    if apart {
        let _turn = super::TURN.lock().await;
        print!(
            "{}",
            String::from_utf8_lossy(&run_child(marker, "fault").stderr)
        );
    }
    apart
}
