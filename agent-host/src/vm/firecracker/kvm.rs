//! Whether KVM runs a guest's instructions. This probe needs no image and no Firecracker, and so can come
//! before anything is installed.

use anyhow::{Context, Result, bail};
use kvm_ioctls::{Kvm, VcpuExit};

use crate::platform::sys;

const PORT: u8 = 0x10;
const ANSWER: u8 = 42;
/// `mov al, ANSWER; out PORT, al`
const PROGRAM: [u8; 4] = [0xb0, ANSWER, 0xe6, PORT];
/// A new CPU starts 16 bytes below 4 GiB.
const LAST_PAGE: u64 = 0xffff_f000;
const RESET_VECTOR: usize = 0xff0;
/// Older Intel CPUs need three pages for a task state segment, to run in real mode.
const TASK_STATE: usize = 0xfffb_d000;

pub fn run_tiny_guest() -> Result<()> {
    let vm = Kvm::new().context("cannot open /dev/kvm")?.create_vm();
    let vm = vm.context("cannot create a VM. Stop any other hypervisor, such as VirtualBox")?;
    vm.set_tss_address(TASK_STATE)?;
    let mut page = [0; _];
    page[RESET_VECTOR..][..PROGRAM.len()].copy_from_slice(&PROGRAM);
    sys::give_page(&vm, LAST_PAGE, page)?;
    match vm.create_vcpu(0)?.run()? {
        VcpuExit::IoOut(port, [ANSWER]) if port == u16::from(PORT) => Ok(()),
        exit => bail!("a probe guest ended with {exit:?}"),
    }
}
