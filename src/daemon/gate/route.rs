//! What one generation of a pool says about its gate.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::admission::Admission;
use super::slot::Asked;
use super::suspects::Target;
use super::upstream::Upstream;
use crate::config::GateSettings;
use crate::daemon::engine::PoolMember;

pub struct Route {
    pub(super) admission: Admission,
    pub(super) upstream: Arc<Upstream>,
    pub(super) key_header: Option<String>,
    pub(super) class_header: Option<String>,
}

impl Route {
    pub fn new(
        member: Arc<PoolMember>,
        settings: &GateSettings,
        upstream: Arc<Upstream>,
        exiting: CancellationToken,
    ) -> Self {
        Self {
            admission: Admission::new(member, exiting),
            upstream,
            key_header: settings.key_header.clone(),
            class_header: settings.class_header.clone(),
        }
    }

    pub(super) fn asked<'a>(&'a self, target: Target, key: Option<&'a str>) -> Asked<'a> {
        Asked { upstream: &self.upstream, guarded: self.admission.guarded(), target, key }
    }

    pub fn member(&self) -> Arc<PoolMember> {
        self.admission.member.clone()
    }
}
