//! The server, over loopback.

use std::net::SocketAddr;

use generate::{Settings, server};
use reqwest::{Client, Response};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::rig::{BLOCKS, Rig, SETTINGS};
use crate::tiny::{CONTEXT, Tiny};

const TEXT: &str = "né\n\ndata: €";

struct Server {
    address: SocketAddr,
    /// Dropping it stops the server.
    stop: Option<oneshot::Sender<()>>,
    task: JoinHandle<()>,
    rig: Rig,
}

impl Server {
    async fn new(settings: Settings) -> Self {
        let rig = Rig::new(Tiny::reciting(TEXT), settings).await;
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let address = listener.local_addr().unwrap();
        let (stop, stopped) = oneshot::channel();
        let stopped = async { _ = stopped.await };
        let serving = server::serve(rig.engine.clone(), "tiny".into(), listener, stopped);
        Self {
            address,
            stop: Some(stop),
            task: tokio::spawn(serving),
            rig,
        }
    }

    /// Sends a request at once, and returns a future of its response.
    fn post(&self, body: impl ToString) -> impl Future<Output = Response> + 'static {
        let request = client().post(format!("http://{}/v1/completions", self.address));
        let sending = tokio::spawn(request.body(body.to_string()).send());
        async { sending.await.unwrap().unwrap() }
    }

    /// Sends a request on a connection that the test controls.
    async fn connect(&self, body: &str) -> TcpStream {
        let mut stream = TcpStream::connect(self.address).await.unwrap();
        let head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length";
        let request = format!("{head}: {}\r\n\r\n{body}", body.len());
        stream.write_all(request.as_bytes()).await.unwrap();
        stream
    }

    /// Waits until a request has been given blocks.
    async fn admitted(&self) {
        while self.rig.engine.free_blocks() == BLOCKS {
            self.rig.settle().await;
        }
    }
}

pub fn client() -> Client {
    Client::builder().no_proxy().build().unwrap()
}

fn request(stream: bool) -> Value {
    json!({"prompt": "x", "max_tokens": 40, "stream": stream})
}

async fn events(response: Response) -> Vec<Value> {
    assert_eq!(response.headers()["content-type"], "text/event-stream");
    let body = response.text().await.unwrap();
    let events = body.strip_suffix("data: [DONE]\n\n").unwrap();
    let parse = |it: &str| serde_json::from_str(it.strip_prefix("data: ").unwrap()).unwrap();
    events.split_terminator("\n\n").map(parse).collect()
}

fn text(parts: &[Value]) -> String {
    let pieces = parts.iter().map(|it| it["choices"][0]["text"].as_str());
    pieces.flatten().collect()
}

async fn assert_refused(response: Response, status: u16, cause: &str) {
    assert_eq!(response.status(), status, "for {cause}");
    let json: Value = response.json().await.unwrap();
    let message = json["error"]["message"].as_str().unwrap();
    assert!(message.contains(cause), "{message} lacks {cause}");
}

#[tokio::test]
async fn it_answers_each_form_of_prompt_and_takes_neutral_options() {
    let server = Server::new(SETTINGS).await;
    let prompts = json!(["x", ["x"], [120], [[120]], "", null]);
    for prompt in prompts.as_array().unwrap() {
        let response = server.post(json!({
            "model": "any", "prompt": prompt, "max_tokens": 3, "temperature": 0, "top_p": 1,
            "n": 1, "echo": false, "stop": null, "logit_bias": {},
        }));
        let json: Value = response.await.json().await.unwrap();
        let choice = json!({"text": "né", "index": 0, "logprobs": null, "finish_reason": "length"});
        let usage = json!({"prompt_tokens": 1, "completion_tokens": 3, "total_tokens": 4});
        assert_eq!((&json["choices"][0], &json["usage"]), (&choice, &usage));
        assert_eq!(json["object"], "text_completion");
        assert_eq!(json["model"], "tiny");
    }
}

#[tokio::test]
async fn it_streams_whole_characters_and_then_the_usage() {
    let server = Server::new(SETTINGS).await;
    let mut body = request(true);
    body["stream_options"] = json!({"include_usage": true});
    let events = events(server.post(body).await).await;
    let [pieces @ .., last, usage] = &events[..] else {
        panic!("{events:?}");
    };
    assert_eq!(text(&events), TEXT);
    assert_eq!(pieces.len(), TEXT.chars().count());
    for piece in pieces {
        assert!(piece["choices"][0]["finish_reason"].is_null());
        assert_eq!(piece["id"], last["id"]);
        assert_eq!(piece.get("usage"), Some(&Value::Null));
    }
    assert_eq!(last.get("usage"), Some(&Value::Null));
    assert_eq!(last["choices"][0]["finish_reason"], "stop");
    assert_eq!(usage["usage"]["completion_tokens"], TEXT.len() + 1);
}

#[tokio::test]
async fn a_stream_has_no_usage_unless_that_is_asked_for() {
    let server = Server::new(SETTINGS).await;
    for options in [json!(null), json!({}), json!({"include_usage": null})] {
        let mut body = request(true);
        body["stream_options"] = options;
        let events = events(server.post(body).await).await;
        assert!(events.iter().all(|it| it.get("usage").is_none()));
    }
}

#[tokio::test]
async fn a_bad_request_is_told_the_cause() {
    let server = Server::new(SETTINGS).await;
    for (name, value, cause) in [
        ("prompt", json!("x".repeat(CONTEXT)), "context of 72"),
        ("prompt", json!([257]), "257 is past the vocabulary"),
        ("prompt", json!(["a", "b"]), "one string"),
        ("prompt", json!([[1], [2]]), "one list of tokens"),
        ("max_tokens", json!(u64::MAX), "context of 72"),
        ("max_tokens", json!(0), "max_tokens"),
        ("max_tokens", json!(-1), "max_tokens"),
        ("stream", json!("yes"), "stream"),
        ("temperature", json!(0.7), "temperature"),
        ("n", json!(2), "\"n\""),
        ("stop", json!(["."]), "stop"),
        ("logprobs", json!(0), "logprobs"),
        ("echo", json!(true), "echo"),
        ("unheard_of", json!(1), "unheard_of"),
    ] {
        let mut body = request(true);
        body[name] = value;
        assert_refused(server.post(body).await, 400, cause).await;
    }
    for (body, cause) in [
        ("", "EOF while parsing"),
        (r#"{"prompt": "x""#, "EOF while parsing"),
        (r#"{"prompt": "x"} more"#, "trailing characters"),
        ("[]", "a JSON object"),
        ("{}", "missing field `prompt`"),
    ] {
        assert_refused(server.post(body).await, 400, cause).await;
    }
    let large = " ".repeat((256 << 10) + 1);
    assert_refused(server.post(large).await, 413, "over 262144 bytes").await;
    for (path, status) in [("models", 404), ("completions", 405)] {
        let request = client().get(format!("http://{}/v1/{path}", server.address));
        assert_refused(request.send().await.unwrap(), status, "only POST").await;
    }
}

#[tokio::test]
async fn a_client_that_hangs_up_frees_its_blocks_within_a_step() {
    for stream in [false, true] {
        let server = Server::new(SETTINGS).await;
        let rig = &server.rig;
        let hold = server.rig.simulator.hold_all();
        let mut connection = server.connect(&request(stream).to_string()).await;
        server.admitted().await;
        rig.step(&hold, 3).await;
        assert_eq!(rig.engine.free_blocks(), BLOCKS - 3);
        // The server closes its half once it has seen ours close.
        connection.shutdown().await.unwrap();
        connection.read_to_end(&mut Vec::new()).await.unwrap();
        rig.step(&hold, 1).await;
        assert_eq!(rig.engine.free_blocks(), BLOCKS);
    }
}

#[tokio::test]
async fn it_sheds_load_and_recovers() {
    let mut settings = SETTINGS;
    settings.backlog = 1;
    let server = Server::new(settings).await;
    let hold = server.rig.simulator.hold_all();
    let running = server.post(request(true)).await;
    server.admitted().await;
    let waiting = server.post(request(true)).await;
    assert_refused(server.post(request(true)).await, 503, "too many").await;
    hold.release();
    assert_eq!(text(&events(running).await), TEXT);
    assert_eq!(text(&events(waiting).await), TEXT);
    assert_eq!(server.post(request(false)).await.status(), 200);
}

#[tokio::test]
async fn a_stop_finishes_the_requests_under_way() {
    let mut server = Server::new(SETTINGS).await;
    let hold = server.rig.simulator.hold_all();
    let whole = server.post(request(false));
    server.admitted().await;
    let streamed = server.post(request(true)).await;
    let mut idle = server.connect("").await;
    idle.read_u8().await.unwrap();

    server.stop = None;
    // The idle connection is closed once the server has begun to stop.
    idle.read_to_end(&mut Vec::new()).await.unwrap();
    server.rig.step(&hold, 8).await;
    assert!(!server.task.is_finished());
    hold.release();
    assert_eq!(text(&[whole.await.json().await.unwrap()]), TEXT);
    assert_eq!(text(&events(streamed).await), TEXT);
    server.task.await.unwrap();
    drop(server.rig.engine);
    server.rig.scheduler.await.unwrap().unwrap();
}

#[tokio::test]
async fn a_fault_is_told_to_each_client_and_ends_the_server() {
    let server = Server::new(SETTINGS).await;
    let hold = server.rig.simulator.hold_all();
    let whole = server.post(request(false));
    server.admitted().await;
    let streamed = server.post(request(true)).await;
    server.rig.step(&hold, 5).await;

    server.rig.simulator.fault();
    assert_refused(whole.await, 500, "the engine has stopped").await;
    let last = events(streamed).await.pop().unwrap();
    assert_eq!(last["error"]["message"], "the engine has stopped");
    server.task.await.unwrap();
}
