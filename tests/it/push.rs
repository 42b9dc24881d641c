//! Push subscriptions, to an endpoint that the test runs.

use std::convert::Infallible;

use http_body_util::BodyExt as _;
use hyper::http::request::Parts;
use tokio::sync::{mpsc, oneshot};

use crate::harness::*;

/// A request, its body, and where to put the status to answer with.
type Call = (Parts, Value, oneshot::Sender<u16>);

pub(crate) async fn endpoint() -> (String, mpsc::Receiver<Call>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (url, (sender, calls)) =
        (format!("http://{}/hook", listener.local_addr().unwrap()), mpsc::channel(64));
    let service = hyper::service::service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
        let sender = sender.clone();
        async move {
            let ((head, body), (answer, status)) = (request.into_parts(), oneshot::channel());
            let body = serde_json::from_slice(&body.collect().await.unwrap().to_bytes()).unwrap_or_default();
            let _ = sender.send((head, body, answer)).await;
            let reply = hyper::Response::builder()
                .status(status.await.unwrap_or(500))
                .header("location", "/elsewhere");
            Ok::<_, Infallible>(reply.body(String::new()).unwrap())
        }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let builder = hyper::server::conn::http1::Builder::new();
            tokio::spawn(builder.serve_connection(hyper_util::rt::TokioIo::new(socket), service.clone()));
        }
    });
    (url, calls)
}

#[tokio::test]
async fn an_endpoint_that_is_down_for_a_while_gets_everything_afterwards_across_a_restart() {
    let (mut server, (url, mut calls)) = (Server::start().await, endpoint().await);
    let name = "projects/farm/subscriptions/hook";
    let push = json!({ "pushEndpoint": url, "attributes": { "bearer-secret": "hush" } });
    let created =
        server.admin.put(name, json!({ "topic": "projects/farm/topics/events", "pushConfig": push })).await;
    assert_eq!(created.unwrap()["pushConfig"], json!({ "pushEndpoint": url }));
    let mut client = server.device("pump").await.mqtt().await;
    for text in ["a", "b", "c"] {
        client.publish_acknowledged("/devices/pump/events", text.as_bytes()).await;
    }
    for status in [503, 307, 404, 203] {
        let (head, _, answer) = within(calls.recv()).await.unwrap();
        assert_eq!(head.uri.path(), "/hook", "no redirect is followed");
        answer.send(status).unwrap();
    }
    server.stop(rustix::process::Signal::KILL).await;

    let (server, mut accepted) = (server.start_again().await, std::collections::BTreeSet::new());
    while accepted.len() < 3 {
        let (head, body, answer) = within(calls.recv()).await.unwrap();
        let message = &body["message"];
        assert_eq!(head.headers["authorization"], "Bearer hush");
        assert_eq!([&body["subscription"], &message["attributes"]["deviceId"]], [name, "pump"]);
        assert!(message["messageId"] == message["message_id"] && message["publish_time"].is_string());
        accepted.extend(answer.send(204).ok().map(|()| text_of(&message["data"])));
    }
    assert_eq!(Vec::from_iter(accepted), ["a", "b", "c"]);
    let backlog = format!("{name}/backlog");
    eventually(async || (server.admin.get(&backlog).await.unwrap()["messages"] == 0).then_some(())).await;

    let pull = server.admin.post(&format!("{name}:pull"), json!({ "maxMessages": 1 })).await;
    assert_refused(pull, "FAILED_PRECONDITION", "push subscription");
    server.admin.post(&format!("{name}:modifyPushConfig"), json!({ "pushConfig": {} })).await.unwrap();
    assert!(server.admin.pull(name).await.is_empty());
}

#[tokio::test]
async fn only_the_owner_may_push_to_this_machine() {
    let (server, (url, _calls)) = (Server::start().await, endpoint().await);
    let boss = server.admin.with_token(&server.token_for("boss", "admin").await);
    for host in ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]"] {
        let push = json!({ "pushEndpoint": url.replace("127.0.0.1", host) });
        let fields = json!({ "topic": "projects/farm/topics/events", "pushConfig": push });
        assert_refused(
            boss.put("projects/farm/subscriptions/hook", fields).await,
            "PERMISSION_DENIED",
            "loopback",
        );
    }
}
