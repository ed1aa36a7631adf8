//! What the egress process is told of one session.

use paddock_protocol::{
    host_link::Spec,
    policy::Destination,
    run::Supervision,
    secret::{Binding, SecretValues},
};
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Rules {
    pub spec: Spec,
    pub values: SecretValues,
}

impl Rules {
    pub fn bindings<'a>(
        &'a self,
        destination: &'a Destination,
        port: u16,
    ) -> impl Iterator<Item = &'a Binding> {
        self.spec.secrets.iter().filter(move |binding| binding.covers(destination, port))
    }

    /// Whether each request to it must be read.
    pub fn inspects(&self, destination: &Destination, port: u16) -> bool {
        self.spec.policy.restricts(destination)
            || self.bindings(destination, port).next().is_some()
            || self.metering(destination).is_some()
    }

    pub fn metering(&self, destination: &Destination) -> Option<&Supervision> {
        self.spec.run.as_ref().filter(|run| run.prices.meters(destination))
    }

    /// A supervisor that has restarted with the server away has no values to give.
    pub fn keep_values_of(&mut self, older: &Self) {
        for version in self.spec.secrets.iter().map(|binding| binding.version) {
            self.values.extend(older.values.get(&version).map(|value| (version, value.clone())));
        }
    }
}
