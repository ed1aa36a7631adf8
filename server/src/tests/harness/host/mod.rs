//! A scripted host. It speaks the real link, and by default carries out each intent at once.

mod link;
mod vm;

use std::collections::BTreeMap;

use paddock_protocol::{
    ApprovalId, HostId, Mebibytes, Resources, SessionId,
    approval::{Delivery, Question},
    guest::{Command, Exit},
    host_link::{Authority, Capabilities, Desired, HostStatus, Report, Stored},
    policy::{Body, Request, Subject},
    run::Cutoff,
};
use serde_json::{Value, json};
use tokio::sync::watch;

use self::vm::{Faults, Vm};
use super::{Client, eventually, guest::Scripts, text};
use crate::platform::clock;

#[derive(Clone)]
pub struct Host {
    name: String,
    /// For asking whether the server takes this host to be online.
    admin: Client,
    state: watch::Sender<State>,
}

struct State {
    status: HostStatus,
    scripts: Scripts,
    /// Those that are deleted stay, as a real host remembers them too.
    vms: BTreeMap<SessionId, Vm>,
    faults: Faults,
    extra_reports: Vec<Report>,
    authority: Option<Authority>,
    inventory: Vec<Stored>,
    /// Every event so far. An event's offset in the spool is its position, counted from 1.
    events: Vec<Value>,
    is_connected: bool,
    is_stalled: bool,
    withholds_events: bool,
}

impl Host {
    pub(super) async fn enrol(
        admin: &Client,
        name: &str,
        scripts: Scripts,
        configure: impl FnOnce(&mut HostStatus),
    ) -> Self {
        let mut status = HostStatus {
            version: env!("CARGO_PKG_VERSION").to_owned(),
            vmm: "scripted".to_owned(),
            capacity: Resources { cpus: 8, memory: Mebibytes::gib(16), disk: Mebibytes::gib(100) },
            labels: Default::default(),
            built_ins: vec!["base".to_owned()],
            kind: "scripted".to_owned(),
            capabilities: Capabilities::current(),
            machine: String::new(),
            store: None,
        };
        configure(&mut status);
        let token = text(&admin.post("/v1/enrolment-tokens", json!({})).await.ok()["token"]);
        let id = HostId::generate();
        let secret = format!("the secret of {id}");
        let enrolment = json!({"id": id, "name": name, "secret": secret});
        admin.with_token(&token).post("/v1/hosts", enrolment).await.ok();

        let state = watch::Sender::new(State {
            status,
            scripts,
            vms: BTreeMap::new(),
            faults: Faults::default(),
            extra_reports: Vec::new(),
            authority: None,
            inventory: Vec::new(),
            events: Vec::new(),
            is_connected: false,
            is_stalled: false,
            withholds_events: false,
        });
        let host = Self { name: name.to_owned(), admin: admin.clone(), state };
        tokio::spawn(link::keep_dialling(host.clone(), admin.with_token(&secret)));
        host.connect().await;
        host
    }

    /// Every change goes through here, so that the VMs follow from the state.
    fn change(&self, change: impl FnOnce(&mut State)) {
        self.state.send_modify(|state| {
            change(state);
            if !state.is_stalled {
                state.vms.values_mut().for_each(|vm| vm.converge(&state.faults));
            }
        });
    }

    pub(super) fn converge(&self) {
        self.change(|_| {});
    }

    fn accept(&self, intent: Desired) {
        self.change(|state| match state.vms.get_mut(&intent.session) {
            Some(vm) => vm.accept(intent),
            None => drop(state.vms.insert(intent.session, Vm::new(intent, state.scripts.clone()))),
        });
    }

    /// The newest session of this name that the host has heard of.
    #[track_caller]
    fn find(&self, session: &str) -> SessionId {
        let state = self.state.borrow();
        let found = state.vms.values().rfind(|vm| vm.intent.spec.name.as_str() == session);
        found.unwrap_or_else(|| panic!("{} has no session {session}", self.name)).intent.session
    }

    #[track_caller]
    fn change_vm(&self, session: &str, change: impl FnOnce(&mut Vm)) {
        let id = self.find(session);
        self.change(|state| change(state.vms.get_mut(&id).unwrap()));
    }

    /// The last intent that arrived for a session.
    #[track_caller]
    pub fn intent(&self, session: &str) -> Desired {
        let id = self.find(session);
        self.state.borrow().vms[&id].intent.clone()
    }

    /// The last intent of every session, oldest session first.
    pub fn intents(&self) -> Vec<Desired> {
        self.state.borrow().vms.values().map(|vm| vm.intent.clone()).collect()
    }

    #[track_caller]
    pub fn last_report(&self, session: &str) -> Report {
        let id = self.find(session);
        self.state.borrow().vms[&id].report.clone().unwrap()
    }

    /// Sends a report that no VM stands behind, ahead of any later one.
    pub fn send_report(&self, report: Report) {
        self.change(|state| state.extra_reports.push(report));
    }

    /// The last CA that the server has sent.
    pub fn authority(&self) -> Option<Authority> {
        self.state.borrow().authority.clone()
    }

    /// Says which snapshots and volumes are in the host's store.
    pub fn set_inventory(&self, inventory: Vec<Stored>) {
        self.change(|state| state.inventory = inventory);
    }

    pub async fn connect(&self) {
        self.change(|state| state.is_connected = true);
        self.until_online(true).await;
    }

    /// Connects again as a host of another release.
    pub async fn declare(&self, capabilities: Capabilities) {
        self.disconnect().await;
        self.change(|state| state.status.capabilities = capabilities);
        self.connect().await;
    }

    /// Closes the link. The VMs carry on.
    pub async fn disconnect(&self) {
        self.change(|state| state.is_connected = false);
        self.until_online(false).await;
    }

    pub async fn until_online(&self, is_online: bool) {
        let is_so = |host: &Value| host["name"] == *self.name && host["online"] == is_online;
        eventually(async || self.admin.list("/v1/hosts").await, |all| all.iter().any(is_so)).await;
    }

    /// While stalled, the host takes intents, but neither acts on them nor enforces a limit.
    pub fn stall(&self, is_stalled: bool) {
        self.change(|state| state.is_stalled = is_stalled);
    }

    /// Every VM that starts from now on fails with this reason, if there is one.
    pub fn fail_starts(&self, reason: Option<&str>) {
        self.change(|state| state.faults.start = reason.map(str::to_owned));
    }

    /// The same, for every snapshot.
    pub fn fail_snapshots(&self, reason: Option<&str>) {
        self.change(|state| state.faults.snapshot = reason.map(str::to_owned));
    }

    /// Ends a run as its host does at a limit. Deadlines need no such call.
    #[track_caller]
    pub fn cut_off(&self, session: &str, cutoff: Cutoff) {
        self.change_vm(session, |vm| vm.cut_off(cutoff));
    }

    /// Has the session ask whether it may post to this URL. Returns the question's id, once the server has it.
    pub async fn ask(&self, session: &str, url: &str) -> String {
        let request = Request::to_url("POST", &url.parse().unwrap(), Body::Data).unwrap();
        let question = Question {
            id: ApprovalId::generate(),
            fingerprint: url.to_owned(),
            subject: Subject::of_request(&request, None),
            rule: "*".to_owned(),
            asked_at: clock::now(),
            expires_at: clock::now() + self.intent(session).spec.policy.time_to_answer().0,
        };
        let id = question.id;
        self.change_vm(session, |vm| vm.logbook.get_or_insert_default().waiting.push(question));
        eventually(
            async || self.admin.get(&format!("/v1/approvals/{id}")).await.status,
            |it| *it == 200,
        )
        .await;
        id.to_string()
    }

    /// Pauses a run, as its host does when a question has waited for a while.
    #[track_caller]
    pub fn put_to_sleep(&self, session: &str) {
        self.change_vm(session, Vm::sleep);
    }

    /// Has the guest make a request that was approved.
    #[track_caller]
    pub fn use_approval(&self, session: &str, id: &str) {
        let delivery = Delivery { id: id.parse().unwrap(), went_through: true };
        self.change_vm(session, |vm| vm.logbook.get_or_insert_default().deliveries.push(delivery));
    }

    /// Waits until a run's agent is at work.
    pub async fn until_agent_works(&self, session: &str) {
        let working = async || {
            let state = self.state.borrow();
            let vms = state.vms.values().filter(|vm| vm.guest.has_working_agent());
            Vec::from_iter(vms.map(|vm| vm.intent.spec.name.to_string()))
        };
        eventually(working, |names| names.iter().any(|name| name == session)).await;
    }

    /// Waits until an installer runs its command, which lasts until [`Self::end_jobs`]. Returns its name.
    pub async fn until_installer_works(&self) -> String {
        let working = async || {
            let state = self.state.borrow();
            let is_installing = |vm: &&Vm| vm.intent.spec.is_builder && vm.guest.has_running_job();
            state.vms.values().find(is_installing).map(|vm| vm.intent.spec.name.to_string())
        };
        eventually(working, Option::is_some).await.unwrap()
    }

    #[track_caller]
    pub fn end_jobs(&self, session: &str, status: u8) {
        self.change_vm(session, |vm| vm.guest.end_jobs(Exit::Code(status)));
    }

    /// Has the agent of a [`super::Script::endless`] run exit.
    pub async fn end_agent(&self, session: &str, status: u8) {
        self.until_agent_works(session).await;
        self.end_jobs(session, status);
    }

    /// The command and the input of the session's latest job.
    #[track_caller]
    pub fn last_launch(&self, session: &str) -> (Command, String) {
        let id = self.find(session);
        self.state.borrow().vms[&id].guest.last_launch().unwrap()
    }

    /// Records an event of the host's own. `detail` is as the API shows it.
    #[track_caller]
    pub fn record(&self, session: &str, detail: Value) {
        self.record_from("host", self.find(session), detail);
    }

    pub fn record_from(&self, source: &str, session: SessionId, detail: Value) {
        let event =
            json!({"session": session, "time": clock::now(), "source": source, "detail": detail});
        self.change(|state| state.events.push(event));
    }

    /// Records that the session was refused a connection.
    #[track_caller]
    pub fn deny(&self, session: &str, destination: &str) {
        let connect = json!({
            "kind": "connect", "destination": destination, "port": 443, "protocol": "tcp",
            "verdict": "denied", "rule": null, "bytes_sent": 0, "bytes_received": 0,
        });
        self.record(session, connect);
    }

    /// While events are withheld, the server is not told that it has them all either.
    pub fn withhold_events(&self, withholds_events: bool) {
        self.change(|state| state.withholds_events = withholds_events);
    }
}
