//! The program itself.

use std::process::Command;

use tempfile::TempDir;

use crate::tiny::Tiny;

fn program(folder: &TempDir) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_generate"));
    command.current_dir(folder);
    command.args(["--simulated", "--model", "."]);
    command
}

#[test]
fn it_completes_a_prompt_without_control_characters() {
    let folder = Tiny::reciting("é\x1b[0m").save();
    let output = program(&folder).arg("x").output().unwrap();
    assert!(output.status.success(), "{output:?}");
    assert_eq!(String::from_utf8(output.stdout).unwrap(), "xé\u{FFFD}[0m\n");
}

#[test]
fn it_fails_with_the_cause() {
    let folder = Tiny::new().save();
    let output = program(&folder).arg("x".repeat(99)).output().unwrap();
    assert_eq!((output.status.code(), output.stdout.len()), (Some(1), 0));
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(errors.contains("the model's context of 72"), "{errors}");
}

#[cfg(unix)]
#[tokio::test]
async fn it_serves_and_drains_on_sigterm() {
    use rustix::process::{Pid, Signal, kill_process};
    use std::io::{BufRead, BufReader};
    use std::process::{Child, Stdio};

    struct Running(Child);
    impl Drop for Running {
        fn drop(&mut self) {
            _ = self.0.kill().and_then(|()| self.0.wait());
        }
    }

    let folder = Tiny::new().save();
    let mut command = program(&folder);
    command.args(["--port", "0"]).stderr(Stdio::piped());
    let Running(child) = &mut Running(command.spawn().unwrap());
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    let line = lines.find_map(|it| it.ok().filter(|it| it.starts_with("Serving ")));
    let (name, url) = line.as_ref().unwrap().split_once(" at ").unwrap();
    let expected = folder.path().file_name().unwrap();
    assert_eq!(name, format!("Serving {expected:?}"));

    let request = crate::server::client().post(format!("{url}/completions"));
    let body = r#"{"prompt": "x", "max_tokens": 70, "stream": true}"#;
    let response = request.body(body).send().await.unwrap();
    kill_process(Pid::from_child(child), Signal::TERM).unwrap();
    let events = response.text().await.unwrap();
    assert!(events.contains(r#""finish_reason":"length""#), "{events}");
    assert!(child.wait().unwrap().success());
}
