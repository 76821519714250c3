//! The `url` handler: one POST for each attempt.

use std::pin::Pin;
use std::time::Duration;

use crate::config::UrlSettings;
use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};

use super::http::{Endpoint, Response};
use super::{Outcome, Reply, Request};

const POOL: HeaderName = HeaderName::from_static("hotpool-pool");
const TASK_ID: HeaderName = HeaderName::from_static("hotpool-task-id");
const ATTEMPT: HeaderName = HeaderName::from_static("hotpool-attempt");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");

pub struct Url {
    endpoint: Endpoint,
    max_output: usize,
    max_hold: Duration,
}

impl Url {
    pub fn new(pool: &str, settings: &UrlSettings, max_output: usize) -> anyhow::Result<Self> {
        let mut endpoint = Endpoint::new(&settings.url, settings.ca_file.as_deref())?;
        endpoint.headers.insert(POOL, pool.parse()?);
        for (name, value) in &settings.headers {
            let mut value = HeaderValue::from_str(value.expose())?;
            value.set_sensitive(true);
            endpoint.headers.insert(name.parse::<HeaderName>()?, value);
        }
        Ok(Self { endpoint, max_output, max_hold: settings.max_hold })
    }

    pub async fn run(
        &self,
        request: Request<'_>,
        stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        let headers = self.headers(&request);
        tokio::select! {
            biased;
            () = stop => Outcome::Stopped.into(),
            sent = self.endpoint.post(headers, request.payload, self.max_output) => match sent {
                Ok(response) => {
                    let reply = self.judge(&response).into();
                    Reply { output: response.body, ..reply }
                }
                Err(outcome) => outcome.into(),
            },
        }
    }

    fn headers(&self, request: &Request<'_>) -> HeaderMap {
        let value = |text: Option<&str>| HeaderValue::from_str(text?).ok();
        let mut headers = self.endpoint.headers.clone();
        headers.extend(value(Some(request.id)).map(|id| (TASK_ID, id)));
        headers.insert(ATTEMPT, request.attempt.into());
        headers.extend(value(request.traceparent).map(|parent| (TRACEPARENT, parent)));
        headers.entry(CONTENT_TYPE).or_insert_with(|| {
            value(request.content_type)
                .unwrap_or(const { HeaderValue::from_static("application/octet-stream") })
        });
        headers
    }

    fn judge(&self, response: &Response) -> Outcome {
        match (response.status.as_u16(), response.hold()) {
            (200..300, _) => Outcome::Succeeded,
            (_, Some(pause)) => Outcome::Hold(pause.min(self.max_hold), response.describe()),
            (408 | 429, _) => Outcome::Retry(response.describe()),
            (500.., _) => Outcome::Unavailable(response.describe()),
            (300..400, _) => {
                Outcome::Fatal(format!("{}; redirects are not followed", response.describe()))
            }
            _ => Outcome::Fatal(response.describe()),
        }
    }
}
