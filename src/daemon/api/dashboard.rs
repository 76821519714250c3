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

const SCRIPT: &str = "text/javascript; charset=utf-8";

pub static FILES: [File; 5] = [
    File {
        path: "/",
        content_type: "text/html; charset=utf-8",
        text: include_str!("dashboard/index.html"),
    },
    File {
        path: "/style.css",
        content_type: "text/css; charset=utf-8",
        text: include_str!("dashboard/style.css"),
    },
    File {
        path: "/icon.svg",
        content_type: "image/svg+xml",
        text: include_str!("dashboard/icon.svg"),
    },
    File { path: "/app.js", content_type: SCRIPT, text: include_str!("dashboard/app.js") },
    File { path: "/chart.js", content_type: SCRIPT, text: include_str!("dashboard/chart.js") },
];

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
