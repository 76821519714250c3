//! The dashboard's files. They hold no data: the page asks the API, with the token.

use hyper::header::{self, HeaderValue};

use super::reply::{self, Response};

/// Nothing is loaded from elsewhere, no inline script runs, and no other page can frame this one.
const POLICY: &str = "default-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'";

pub struct File {
    pub path: &'static str,
    content_type: &'static str,
    text: &'static str,
}

macro_rules! files {
    ($($content_type:literal: $($name:literal)+,)+) => {
        pub static FILES: &[File] = &[
            File {
                path: "/",
                content_type: "text/html; charset=utf-8",
                text: include_str!("dashboard/index.html"),
            },
            $($(File {
                path: concat!("/", $name),
                content_type: $content_type,
                text: include_str!(concat!("dashboard/", $name)),
            },)+)+
        ];
    };
}

files! {
    "text/css; charset=utf-8": "style.css",
    "image/svg+xml": "icon.svg",
    "text/javascript; charset=utf-8":
        "actions.js" "api.js" "app.js" "chart.js" "daemon.js" "dom.js" "format.js" "history.js"
        "poll.js" "pool.js" "session.js" "steady.js" "task.js" "tasks.js" "tiles.js" "view.js",
}

impl File {
    pub fn response(&self) -> Response {
        let mut response = reply::of_type(self.content_type, self.text);
        let headers = [
            (header::CONTENT_SECURITY_POLICY, POLICY),
            (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (header::CACHE_CONTROL, "no-cache"),
        ];
        let headers = headers.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(headers);
        response
    }
}
