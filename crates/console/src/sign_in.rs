//! Signing in with an operator token, and out again.

use std::sync::Arc;

use cookie::Cookie;
use hyper::StatusCode;
use hyper::body::Incoming;
use hyper::header::{HeaderValue, SET_COOKIE};
use hyper::http::request::Parts;
use maud::html;
use weirgate_gateway::Refusal;

use crate::fields::Fields;
use crate::sessions::Session;
use crate::ui::forms::Form;
use crate::ui::layout::{Page, bare};
use crate::ui::links::with_query;
use crate::{Console, Reply, Site, guard, reply};

pub(crate) const PATH: &str = "/sign-in";
const MAX_FORM_BYTES: usize = 4 * 1024;

impl Console {
    pub(crate) async fn sign_in(
        &self,
        head: &Parts,
        body: Incoming,
        earlier: Option<Arc<Session>>,
        is_tls: bool,
    ) -> Result<Reply, Refusal> {
        let form = Fields::read(head, body, MAX_FORM_BYTES, &self.gateway).await?;
        let caller = self.gateway.operator(form.text("token")).map_err(|_| {
            Refusal::Denied(
                "That token is wrong, or has been revoked. Check that all of it was copied.".into(),
            )
        })?;
        earlier.inspect(|session| session.close());
        let cookie =
            self.sessions.open(caller, guard::is_https(head, is_tls), self.gateway.clock.now().instant)?;
        Ok(with_cookie(reply::redirect(head, &destination(head)), &cookie))
    }

    pub(crate) fn sign_out(&self, head: &Parts, session: &Session) -> Reply {
        session.close();
        with_cookie(reply::redirect(head, PATH), &self.sessions.removal())
    }
}

/// The answer to anyone who has no session.
pub(crate) fn ask(head: &Parts, site: &Site) -> Reply {
    if head.uri.path() != PATH {
        let wanted = head.uri.path_and_query().map_or("", |wanted| wanted.as_str());
        return reply::redirect(
            head,
            &with_query(PATH, &[("next", within_console(wanted).unwrap_or_default())]),
        );
    }
    let token = html! {
        label.field {
            span { "Operator token" }
            input name="token" type="password" required autofocus autocomplete="current-password" placeholder="wg_…";
        }
    };
    let content = html! {
        h1 { "Sign in" }
        p.muted { "The console shows what your token's role allows, as the API does." }
        (Form::new("sign-in", "Sign in").inline(token))
        p.hint {
            @if site.is_demo {
                "This is the demo. Its token is in the terminal where you started it."
            } @else {
                "On the gateway's machine, " code { "weirgate token" } " prints the owner's token."
            }
        }
    };
    reply::html(StatusCode::OK, bare(Page { title: "Sign in".into(), section: None, content }))
}

/// The page that was asked for before signing in.
pub(crate) fn destination(head: &Parts) -> String {
    within_console(Fields::of_query(head).text("next")).unwrap_or("/").to_owned()
}

/// So that a link to the sign-in page cannot send someone on to another site.
fn within_console(link: &str) -> Option<&str> {
    (link.starts_with("/projects/") && link.bytes().all(|byte| byte.is_ascii_graphic())).then_some(link)
}

fn with_cookie(mut reply: Reply, cookie: &Cookie<'_>) -> Reply {
    reply.headers_mut().extend(HeaderValue::try_from(cookie.to_string()).map(|value| (SET_COOKIE, value)));
    reply
}
