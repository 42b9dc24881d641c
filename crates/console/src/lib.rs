//! The operator's web pages, rendered by the server and compiled into the binary.
//!
//! A page is a function from a `Visit` to markup, and a form is posted to the page that shows it.
//! Both call the gateway as the token that signed in, so the console decides no rights of its own:
//! it only leaves out what that token could not use.

mod fields;
mod guard;
mod pages;
mod reply;
mod route;
mod sessions;
mod sign_in;
mod telemetry;
mod ui;
mod visit;

use std::sync::Arc;

use hyper::body::Incoming;
use hyper::http::request::Parts;
use hyper::{Method, Request, StatusCode};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use weirgate_gateway::{Gateway, Refusal, Visitor};

use crate::fields::Fields;
pub use crate::reply::{Body, Reply};
use crate::route::Route;
use crate::sessions::{Session, Sessions};
use crate::visit::{Done, Visit};

/// A config of 64 KB fits, in base64 and then percent-encoded, and so does a command as text.
const MAX_FORM_BYTES: usize = 1 << 20;
/// Each reads all that its topics take in.
const MAX_STREAMS: usize = 64;

/// What the pages say about this installation.
pub struct Site {
    /// The name by which devices reach it.
    pub hostname: String,
    pub admin_port: u16,
    pub is_demo: bool,
}

pub struct Console {
    gateway: Arc<Gateway>,
    site: Arc<Site>,
    sessions: Sessions,
    streams: Arc<Semaphore>,
}

impl Console {
    /// Streams end when `stopping` is cancelled.
    pub fn new(gateway: Arc<Gateway>, site: Site, stopping: CancellationToken) -> Self {
        let sessions = Sessions::new(site.admin_port, stopping);
        Self { gateway, site: Arc::new(site), sessions, streams: Arc::new(Semaphore::new(MAX_STREAMS)) }
    }

    pub async fn answer(&self, request: Request<Incoming>, visitor: &Visitor, is_tls: bool) -> Reply {
        let (head, body) = request.into_parts();
        let answer = self.admit(&head, body, visitor, is_tls).await;
        let mut reply = answer.unwrap_or_else(|refusal| reply::refusal(&head, &refusal, ui::layout::bare));
        guard::harden(reply.headers_mut());
        reply
    }

    /// Everything that comes before a page: assets, the cross-site check, and signing in and out.
    async fn admit(
        &self,
        head: &Parts,
        body: Incoming,
        visitor: &Visitor,
        is_tls: bool,
    ) -> Result<Reply, Refusal> {
        let is_post = match head.method {
            Method::GET | Method::HEAD => false,
            Method::POST => guard::check_same_origin(head).map(|()| true)?,
            _ => return Err(Refusal::invalid("The method", "must be GET or POST")),
        };
        if let Some(asset) = reply::asset(head.uri.path()) {
            return Ok(asset);
        }
        let session = self.sessions.find(&head.headers, self.gateway.clock.now().instant);
        if head.uri.path() == sign_in::PATH && is_post {
            return self.sign_in(head, body, session, is_tls).await;
        }
        let Some(session) = session else { return Ok(sign_in::ask(head, &self.site)) };
        visitor.signed_in();
        match head.uri.path() {
            sign_in::PATH => return Ok(reply::redirect(head, sign_in::destination(head).as_str())),
            "/sign-out" if is_post => return Ok(self.sign_out(head, &session)),
            _ => {}
        }

        let (project, route) = Route::parse(head.uri.path());
        let visit = Arc::new(Visit::new(self, head, session.caller.clone(), project));
        let answer = if is_post {
            self.submit(head, body, &session, visit.clone(), route).await
        } else {
            self.show(head, &session, &visit, &route).await
        };
        Ok(answer.unwrap_or_else(|refusal| {
            reply::refusal(head, &refusal, |page| ui::layout::framed(&visit, page, None))
        }))
    }

    async fn show(
        &self,
        head: &Parts,
        session: &Arc<Session>,
        visit: &Visit,
        route: &Route,
    ) -> Result<Reply, Refusal> {
        match route {
            Route::Home => Ok(reply::redirect(head, &ui::layout::landing(visit)?)),
            Route::Ca => Ok(reply::download("ca.pem", self.gateway.entrance(&visit.caller).ca)),
            Route::Telemetry(device) => telemetry::stream(visit, device, session, &self.streams).await,
            _ => {
                let page = route.show(visit).await?;
                // A page that refreshes itself in another tab must not use up the notice.
                let notice = (!reply::is_for_script(head)).then(|| session.take_notice()).flatten();
                Ok(reply::html(StatusCode::OK, ui::layout::framed(visit, page, notice)))
            }
        }
    }

    async fn submit(
        &self,
        head: &Parts,
        body: Incoming,
        session: &Session,
        visit: Arc<Visit>,
        route: Route,
    ) -> Result<Reply, Refusal> {
        let form = Fields::read(head, body, MAX_FORM_BYTES, &self.gateway).await?;
        // Its own task, so that a browser that leaves cannot stop a write halfway.
        let writing = tokio::spawn({
            let visit = visit.clone();
            async move { route.submit(&visit, &form).await }
        });
        Ok(match writing.await.map_err(|_| Refusal::ShuttingDown)?? {
            Done::Changed { notice, next } => {
                session.leave_notice(notice);
                reply::redirect(head, &next.unwrap_or_else(|| visit.link_with(&[])))
            }
            Done::Answer(answer) if reply::is_for_script(head) => reply::html(StatusCode::OK, answer),
            Done::Answer(answer) => {
                let page = ui::layout::Page::message("Result", answer);
                reply::html(StatusCode::OK, ui::layout::framed(&visit, page, None))
            }
        })
    }
}
