//! Someone at the console, over plain HTTP and with no script.

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::header::{COOKIE, HeaderMap, LOCATION, SET_COOKIE};
use reqwest::{RequestBuilder, Response};

use crate::harness::*;

#[derive(Clone)]
pub(super) struct Operator {
    http: reqwest::Client,
    pub(super) origin: String,
    pub(super) cookie: String,
}

#[derive(Debug)]
pub(super) struct Reply {
    pub(super) status: u16,
    pub(super) headers: HeaderMap,
    pub(super) text: String,
}

impl Operator {
    pub(super) fn at(origin: String, ca: &str) -> Self {
        let roots = reqwest::Certificate::from_pem_bundle(ca.as_bytes()).unwrap();
        let builder = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
        Self { http: builder.tls_certs_only(roots).build().unwrap(), origin, cookie: String::new() }
    }

    pub(super) fn stranger(server: &Server) -> Self {
        Self::at(format!("http://127.0.0.1:{}", server.admin_port), "")
    }

    pub(super) async fn owner(server: &Server) -> Self {
        Self::stranger(server).signed_in(&server.token).await
    }

    /// With a new token that is named after its role.
    pub(super) async fn with_role(server: &Server, role: &str) -> Self {
        Self::stranger(server).signed_in(&server.token_for(&role.replace('/', "-"), role).await).await
    }

    pub(super) async fn signed_in(self, token: &str) -> Self {
        let reply = self.post("/sign-in", &[("token", token)]).await;
        Self { cookie: reply.cookie().split(';').next().unwrap().to_owned(), ..self }
    }

    pub(super) fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.origin)).header(COOKIE, &self.cookie)
    }

    /// A form that does not say where it comes from.
    pub(super) fn form(&self, path: &str, fields: &[(&str, &str)]) -> RequestBuilder {
        let encoded = reqwest::Url::parse_with_params(&self.origin, fields).unwrap();
        self.request(Method::POST, path).body(encoded.query().unwrap_or_default().to_owned())
    }

    pub(super) async fn get(&self, path: &str) -> Reply {
        Reply::to(self.request(Method::GET, path)).await
    }

    pub(super) async fn post(&self, path: &str, fields: &[(&str, &str)]) -> Reply {
        Reply::to(self.form(path, fields).header("origin", &self.origin)).await
    }

    /// A page that must open.
    pub(super) async fn page(&self, path: &str) -> String {
        let reply = self.get(path).await;
        assert_eq!(reply.status, 200, "{path}: {}", reply.text);
        reply.text
    }

    /// Waits until the page holds all of `texts`.
    pub(super) async fn sees(&self, path: &str, texts: &[&str]) {
        let deadline = tokio::time::Instant::now() + PATIENCE - Duration::from_secs(2);
        eventually(async || {
            let page = self.page(path).await;
            let missing = texts.iter().find(|text| !page.contains(*text));
            assert!(missing.is_none() || tokio::time::Instant::now() < deadline, "no {missing:?} in {page}");
            missing.is_none().then_some(())
        })
        .await
    }

    /// Sends a form that must work, and gives the page that it leads to.
    pub(super) async fn submit(&self, path: &str, operation: &str, fields: &[(&str, &str)]) -> String {
        let reply = self.post(path, &[&[("operation", operation)], fields].concat()).await;
        assert!(matches!(reply.status, 200 | 303), "{operation}: {}", reply.text);
        if reply.status == 200 { reply.text } else { self.page(reply.location()).await }
    }

    /// Opens a device's event stream, and reads the comment that says that it is listening.
    pub(super) async fn watch(&self, device: &str) -> Response {
        let mut stream = self.request(Method::GET, &format!("{device}/telemetry")).send().await.unwrap();
        assert_eq!(within(stream.chunk()).await.unwrap().unwrap(), ":\n\n");
        stream
    }

    /// Every page that links lead to from the first, by its path. Each must open.
    pub(super) async fn crawl(&self) -> BTreeMap<String, String> {
        let (mut pages, mut waiting) = (BTreeMap::new(), vec![self.get("/").await.location().to_owned()]);
        while let Some(path) = waiting.pop() {
            if path != "/" && !path.contains("by=") && !pages.contains_key(&path) {
                let page = self.page(&path).await;
                let links = page.split(" href=\"").skip(1).filter_map(|rest| rest.split(['"', '#']).next());
                waiting.extend(links.filter(|link| !link.is_empty()).map(|link| link.replace("&amp;", "&")));
                pages.insert(path, page);
            }
        }
        pages
    }
}

impl Reply {
    pub(super) async fn to(request: RequestBuilder) -> Self {
        let response = within(request.send()).await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, text: response.text().await.unwrap() }
    }

    pub(super) fn location(&self) -> &str {
        self.headers.get(LOCATION).unwrap_or_else(|| panic!("{self:?}")).to_str().unwrap()
    }

    pub(super) fn cookie(&self) -> &str {
        self.headers.get(SET_COOKIE).unwrap_or_else(|| panic!("{self:?}")).to_str().unwrap()
    }

    #[track_caller]
    pub(super) fn assert(&self, status: u16, holding: &str) {
        assert_eq!((self.status, self.text.contains(holding)), (status, true), "{}", self.text);
    }
}

/// What stands between `before` and the next `after`.
#[track_caller]
pub(super) fn between<'a>(page: &'a str, before: &str, after: &str) -> &'a str {
    let (_, rest) = page.split_once(before).unwrap_or_else(|| panic!("no {before} in {page}"));
    rest.split(after).next().unwrap()
}
