//! Every request that a host sends to Firecracker. Firecracker refuses a field that it does not know, so
//! some requests depend on its version.

use http::Method;
use paddock_protocol::{Mebibytes, Resources, firecracker::Version};
use serde_json::{Value, json};

use crate::{images::initramfs, network::TAP};

pub const KERNEL_ARGUMENTS: &str = "console=ttyS0 quiet loglevel=3 reboot=k panic=-1 pci=off \
     net.ifnames=0 i8042.noaux i8042.nomux i8042.dumbkbd audit=1 audit_backlog_limit=8192";

pub struct Request {
    pub method: Method,
    pub path: String,
    pub body: Option<Value>,
}

fn put(path: &str, body: Value) -> Request {
    Request { method: Method::PUT, path: path.to_owned(), body: Some(body) }
}

fn patch(path: &str, body: Value) -> Request {
    Request { method: Method::PATCH, ..put(path, body) }
}

/// `volumes` are the drives that follow the session's disk and the toolbox.
pub fn boot(
    version: Version,
    size: Resources,
    tracks_dirty_pages: bool,
    volumes: &[String],
) -> Vec<Request> {
    let machine = json!({"vcpu_count": size.cpus, "mem_size_mib": size.memory.0, "track_dirty_pages": tracks_dirty_pages});
    let kernel = json!({
        "kernel_image_path": "vmlinux",
        "initrd_path": "initramfs",
        "boot_args": format!("{KERNEL_ARGUMENTS} {} init", initramfs::START_AGENT),
    });
    let network =
        json!({"iface_id": "eth0", "host_dev_name": TAP, "guest_mac": "06:00:00:00:00:02"});
    let mut requests = vec![
        put("/machine-config", machine),
        put("/boot-source", kernel),
        put("/network-interfaces/eth0", network),
        put("/vsock", json!({"guest_cid": 3, "uds_path": "vsock"})),
        balloon(version),
        drive(version, "disk", false),
        drive(version, "toolbox", true),
    ];
    requests.extend(volumes.iter().map(|name| drive(version, name, false)));
    requests.push(put("/actions", json!({"action_type": "InstanceStart"})));
    requests
}

fn drive(version: Version, name: &str, is_read_only: bool) -> Request {
    let mut drive = json!({
        "drive_id": name,
        "path_on_host": name,
        "is_root_device": false,
        "is_read_only": is_read_only,
        // The default cache type ignores the guest's flushes.
        "cache_type": "Writeback",
    });
    if version.has_discard() && !is_read_only {
        drive["discard"] = true.into();
    }
    put(&format!("/drives/{name}"), drive)
}

fn balloon(version: Version) -> Request {
    let mut balloon = json!({"amount_mib": 0, "deflate_on_oom": true});
    if version.has_free_page_reporting() {
        balloon["free_page_reporting"] = true.into();
    }
    put("/balloon", balloon)
}

pub fn resize_balloon(size: Mebibytes) -> Request {
    patch("/balloon", json!({"amount_mib": size.0}))
}

pub fn load_snapshot(version: Version, tracks_dirty_pages: bool) -> Request {
    let tracking = match version.loads_with_track_dirty_pages() {
        true => "track_dirty_pages",
        false => "enable_diff_snapshots",
    };
    let memory = json!({"backend_type": "File", "backend_path": "memory"});
    let body = json!({"snapshot_path": "state", "mem_backend": memory, "resume_vm": true, tracking: tracks_dirty_pages});
    put("/snapshot/load", body)
}

pub fn create_snapshot(is_diff: bool) -> Request {
    let kind = if is_diff { "Diff" } else { "Full" };
    let body =
        json!({"mem_file_path": "memory.new", "snapshot_path": "state.new", "snapshot_type": kind});
    put("/snapshot/create", body)
}

/// The amounts are for each second.
pub fn limit_drive(name: &str, bytes: u64, operations: u32) -> Request {
    let each_second = |size: u64| json!({"size": size, "refill_time": 1000});
    let limiter = json!({"bandwidth": each_second(bytes), "ops": each_second(operations.into())});
    patch(&format!("/drives/{name}"), json!({"drive_id": name, "rate_limiter": limiter}))
}

pub fn pause() -> Request {
    patch("/vm", json!({"state": "Paused"}))
}

pub fn resume() -> Request {
    patch("/vm", json!({"state": "Resumed"}))
}

pub fn describe_instance() -> Request {
    Request { method: Method::GET, path: "/".to_owned(), body: None }
}
