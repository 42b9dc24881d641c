//! The real binary, started while the machine's clock is years off.

use rustix::process::Signal;

use super::serving::start_in_year;
use super::*;

#[tokio::test]
#[ignore = "needs faketime"]
async fn a_start_years_ahead_or_behind_expires_no_unread_message() {
    let mut server = Server::start().await;
    let subscription = server.subscription("events").await;
    let mut client = server.device("pump").await.mqtt().await;
    client.publish_acknowledged("/devices/pump/events", b"unread").await;
    server.stop(Signal::TERM).await;

    for year in [2036, 1972] {
        let gateway = start_in_year(server.folder.path(), year).await;
        let backlog = gateway.admin(&server.token).get(&format!("{subscription}/backlog")).await.unwrap();
        assert_eq!(backlog["expired"], 0);
        gateway.stop().await;
    }
    let server = server.start_again().await;
    assert_eq!(payloads(&server.drain("events").await), ["unread"]);
}
