//! Pseudo-terminals.

use std::{
    fs,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    path::PathBuf,
    process::Command,
};

use anyhow::{Context, Result};
use paddock_protocol::guest::{Terminal, TerminalSize};
use pty_process::{OwnedReadPty, OwnedWritePty};
use rustix::termios::{
    self, InputModes, LocalModes, OptionalActions, OutputModes, SpecialCodeIndex as Code, Winsize,
};

/// The agent's side of a terminal. Dropping all three parts hangs up.
pub struct Master {
    pub reader: OwnedReadPty,
    pub writer: OwnedWritePty,
    pub resizer: Resizer,
}

pub struct Resizer(OwnedFd);

impl Resizer {
    pub fn resize(&self, size: TerminalSize) {
        let [ws_xpixel, ws_ypixel] = size.pixels.map_or([0; 2], |it| [it.width, it.height]);
        let size = Winsize { ws_row: size.rows, ws_col: size.columns, ws_xpixel, ws_ypixel };
        let _ = termios::tcsetwinsize(&self.0, size);
    }
}

/// Opens a terminal and gives its other side to `command`. Also returns the path of that side.
pub fn open(terminal: &Terminal, command: &mut Command) -> Result<(Master, PathBuf)> {
    let (master, slave) = pty_process::open().context("cannot open a terminal")?;
    let slave = slave.as_fd();
    let device = fs::read_link(format!("/proc/self/fd/{}", slave.as_raw_fd()))?;
    set_modes(slave, &terminal.modes)?;
    command
        .stdin(slave.try_clone_to_owned()?)
        .stdout(slave.try_clone_to_owned()?)
        .stderr(slave.try_clone_to_owned()?);
    let resizer = Resizer(master.as_fd().try_clone_to_owned()?);
    resizer.resize(terminal.size);
    let (reader, writer) = master.into_split();
    Ok((Master { reader, writer, resizer }, device))
}

/// Applies the modes of RFC 4254, section 8, that mean something on a Linux pseudo-terminal.
fn set_modes(terminal: BorrowedFd<'_>, modes: &[(u8, u32)]) -> Result<()> {
    use {InputModes as I, LocalModes as L, OutputModes as O};
    #[rustfmt::skip]
    const CHARACTERS: &[(u8, Code)] = &[
        (1, Code::VINTR), (2, Code::VQUIT), (3, Code::VERASE), (4, Code::VKILL), (5, Code::VEOF),
        (6, Code::VEOL), (7, Code::VEOL2), (8, Code::VSTART), (9, Code::VSTOP), (10, Code::VSUSP),
        (12, Code::VREPRINT), (13, Code::VWERASE), (14, Code::VLNEXT), (18, Code::VDISCARD),
    ];
    #[rustfmt::skip]
    const INPUT: &[(u8, I)] = &[
        (30, I::IGNPAR), (31, I::PARMRK), (32, I::INPCK), (33, I::ISTRIP), (34, I::INLCR),
        (35, I::IGNCR), (36, I::ICRNL), (38, I::IXON), (39, I::IXANY), (40, I::IXOFF),
        (41, I::IMAXBEL), (42, I::IUTF8),
    ];
    #[rustfmt::skip]
    const LOCAL: &[(u8, L)] = &[
        (50, L::ISIG), (51, L::ICANON), (53, L::ECHO), (54, L::ECHOE), (55, L::ECHOK),
        (56, L::ECHONL), (57, L::NOFLSH), (58, L::TOSTOP), (59, L::IEXTEN), (60, L::ECHOCTL),
        (61, L::ECHOKE),
    ];
    const OUTPUT: &[(u8, O)] =
        &[(70, O::OPOST), (72, O::ONLCR), (73, O::OCRNL), (74, O::ONOCR), (75, O::ONLRET)];

    fn find<T: Copy>(table: &[(u8, T)], opcode: u8) -> Option<T> {
        table.iter().find(|(known, _)| *known == opcode).map(|(_, meaning)| *meaning)
    }

    let mut settings = termios::tcgetattr(terminal)?;
    settings.input_modes.insert(I::IUTF8);
    for &(opcode, value) in modes {
        if let Some(index) = find(CHARACTERS, opcode) {
            // SSH says "disabled" with 255, and Linux with 0.
            settings.special_codes[index] = if value == 255 { 0 } else { value as u8 };
        } else if let Some(flag) = find(INPUT, opcode) {
            settings.input_modes.set(flag, value != 0);
        } else if let Some(flag) = find(LOCAL, opcode) {
            settings.local_modes.set(flag, value != 0);
        } else if let Some(flag) = find(OUTPUT, opcode) {
            settings.output_modes.set(flag, value != 0);
        }
    }
    Ok(termios::tcsetattr(terminal, OptionalActions::Now, &settings)?)
}
