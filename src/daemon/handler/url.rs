//! The `url` handler: one POST for each attempt.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};

use super::http::{Endpoint, Response, describe, trouble};
use super::outcome::{Outcome, Reply, Request};
use crate::config::UrlSettings;

const POOL: HeaderName = HeaderName::from_static("hotpool-pool");
const TASK_ID: HeaderName = HeaderName::from_static("hotpool-task-id");
const ATTEMPT: HeaderName = HeaderName::from_static("hotpool-attempt");
const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
const TRACESTATE: HeaderName = HeaderName::from_static("tracestate");

const HEALTH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Url {
    pub health: Option<Arc<Health>>,
    endpoint: Endpoint,
    max_output: usize,
    max_hold: Duration,
}

impl Url {
    pub fn new(pool: &str, settings: &UrlSettings, max_output: usize) -> anyhow::Result<Self> {
        let (endpoint, health) = (endpoint(pool, settings)?, Health::of(pool, settings)?);
        Ok(Self { health, endpoint, max_output, max_hold: settings.max_hold })
    }

    pub async fn run(
        &self,
        request: Request<'_>,
        stop: Pin<&mut impl Future<Output = ()>>,
    ) -> Reply {
        let (headers, body) = (|| self.headers(&request), Some(request.payload.clone()));
        // A failure to connect holds the pool, so one caller's deadline must not cause it.
        let connect_timeout = request.timeout.filter(|_| request.options.timeout.is_none());
        tokio::select! {
            biased;
            () = stop => Outcome::Stopped.into(),
            sent = self.endpoint.send(headers, body, self.max_output, connect_timeout, request.timeout) => match sent {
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
        let options = request.options;
        headers.extend(value(options.traceparent.as_deref()).map(|parent| (TRACEPARENT, parent)));
        headers.extend(value(options.tracestate.as_deref()).map(|state| (TRACESTATE, state)));
        headers.entry(CONTENT_TYPE).or_insert_with(|| {
            value(options.content_type.as_deref())
                .unwrap_or(const { HeaderValue::from_static("application/octet-stream") })
        });
        headers
    }

    fn judge(&self, response: &Response) -> Outcome {
        let (status, pause) = (response.status, response.retry_after);
        trouble(status, pause, self.max_hold).unwrap_or_else(|| match status.as_u16() {
            200..300 => Outcome::Succeeded,
            300..400 => Outcome::Fatal(format!("{}; redirects are not followed", describe(status))),
            _ => Outcome::Fatal(describe(status)),
        })
    }
}

/// The pool's address, with its headers.
fn endpoint(pool: &str, settings: &UrlSettings) -> anyhow::Result<Endpoint> {
    let mut endpoint = Endpoint::new(&settings.url, settings.ca_file.as_deref())?;
    endpoint.headers.insert(POOL, pool.parse()?);
    for (name, value) in &settings.headers {
        let mut value = HeaderValue::from_str(value.expose())?;
        value.set_sensitive(true);
        endpoint.headers.insert(name.parse::<HeaderName>()?, value);
    }
    Ok(endpoint)
}

/// An address that says whether the downstream is up, at the cost of no task.
pub struct Health(Endpoint);

impl Health {
    /// The one that these settings name, if any.
    pub fn of(pool: &str, settings: &UrlSettings) -> anyhow::Result<Option<Arc<Self>>> {
        let Some(url) = &settings.health else { return Ok(None) };
        let mut health = Endpoint::new(url, settings.ca_file.as_deref())?;
        // The pool's headers may hold secrets, which are meant for one server.
        let tasks = endpoint(pool, settings)?;
        if health.is_same_origin(&tasks) {
            health.headers = tasks.headers;
        }
        Ok(Some(Arc::new(Self(health))))
    }

    /// Says what is wrong, unless a GET draws a 2xx.
    pub async fn check(&self) -> Result<(), String> {
        match self.0.send(|| self.0.headers.clone(), None, 0, None, Some(HEALTH_TIMEOUT)).await {
            Ok(response) if response.status.is_success() => Ok(()),
            Ok(response) => Err(describe(response.status)),
            Err(outcome) => Err(outcome.cause().unwrap_or_default().to_owned()),
        }
    }
}
