//! The fields of one system call, from all of its lines.
//!
//! Text is quoted when it is plain and hex otherwise. A long argument comes in parts, `a1[0]`,
//! `a1[1]` and so on.

pub const MAX_ARGUMENTS: usize = 4096;
const MAX_ARGUMENT_BYTES: usize = 128 * 1024;
/// A rename has the most, with five.
const MAX_NAMES: usize = 8;

pub trait Fields<'a>: Iterator<Item = (&'a [u8], &'a [u8])> {}
impl<'a, T: Iterator<Item = (&'a [u8], &'a [u8])>> Fields<'a> for T {}

#[derive(Default)]
pub struct Syscall {
    /// The key of the rule that matched.
    pub key: Vec<u8>,
    /// One of the kernel's `AUDIT_ARCH_*`. A call's number means something only within its
    /// architecture.
    pub arch: u32,
    pub number: u32,
    pub has_succeeded: bool,
    /// The low halves of the call's first arguments, which is all that a descriptor or a mode
    /// takes.
    pub registers: [u32; 4],
    pub result: u32,
    pub pid: u32,
    pub ppid: u32,
    pub uid: u32,
    pub euid: u32,
    pub exe: Vec<u8>,
    pub cwd: Vec<u8>,
    pub names: Vec<Name>,
    pub arguments: Option<Arguments>,
    /// A socket's address, or a module's name.
    pub object: Vec<u8>,
}

/// A file that the call looked up.
#[derive(Default)]
pub struct Name {
    /// The path as the process wrote it. Empty for a call on a descriptor.
    pub text: Vec<u8>,
    pub inode: u64,
    pub is_folder: bool,
    pub role: Role,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Role {
    Parent,
    Created,
    Deleted,
    #[default]
    Other,
}

#[derive(Default)]
pub struct Arguments {
    pub count: u32,
    pub kept: Vec<Vec<u8>>,
    pub truncated: bool,
    bytes: usize,
}

impl Syscall {
    pub fn new<'a>(fields: impl Fields<'a>) -> Self {
        let mut call = Self::default();
        for (name, value) in fields {
            let id = || number(value).unwrap_or(u32::MAX);
            match name {
                [b'a', index @ b'0'..=b'3'] => {
                    call.registers[usize::from(index - b'0')] = parse_radix(value, 16) as u32
                }
                b"arch" => call.arch = parse_radix(value, 16) as u32,
                b"syscall" => call.number = id(),
                b"success" => call.has_succeeded = value == b"yes",
                b"exit" => call.result = id(),
                b"pid" => call.pid = id(),
                b"ppid" => call.ppid = id(),
                b"uid" => call.uid = id(),
                b"euid" => call.euid = id(),
                b"exe" => call.exe = text(value),
                b"key" => call.key = text(value),
                _ => {}
            }
        }
        call
    }

    pub fn take<'a>(&mut self, kind: &[u8], mut fields: impl Fields<'a>) {
        let mut field = |wanted: &[u8]| {
            fields
                .find(|(name, _)| *name == wanted)
                .map(|(_, value)| text(value))
                .unwrap_or_default()
        };
        match kind {
            b"CWD" => self.cwd = field(b"cwd"),
            b"SOCKADDR" => self.object = field(b"saddr"),
            b"KERN_MODULE" => self.object = field(b"name"),
            b"PATH" if self.names.len() < MAX_NAMES => self.names.push(Name::new(fields)),
            b"EXECVE" => {
                let arguments = self.arguments.get_or_insert_default();
                fields.for_each(|(name, value)| arguments.take(name, value));
            }
            _ => {}
        }
    }

    pub fn first(&self, role: Role) -> Option<&Name> {
        self.names.iter().find(|name| name.role == role)
    }
}

impl Name {
    fn new<'a>(fields: impl Fields<'a>) -> Self {
        let mut name = Self::default();
        for field in fields {
            match field {
                (b"name", value) => name.text = text(value),
                (b"inode", value) => name.inode = parse_radix(value, 10),
                (b"mode", value) => name.is_folder = parse_radix(value, 8) & 0o170_000 == 0o040_000,
                (b"nametype", b"PARENT") => name.role = Role::Parent,
                (b"nametype", b"CREATE") => name.role = Role::Created,
                (b"nametype", b"DELETE") => name.role = Role::Deleted,
                _ => {}
            }
        }
        name
    }
}

impl Arguments {
    fn take(&mut self, name: &[u8], value: &[u8]) {
        if name == b"argc" {
            self.count = number(value).unwrap_or(0);
            return;
        }
        let digits = name.strip_prefix(b"a").and_then(|rest| rest.split(|b| *b == b'[').next());
        // This skips `a1_len`, which the parts that follow make redundant.
        let Some(index) = digits.and_then(number::<usize>) else { return };
        if index == self.kept.len() && index < MAX_ARGUMENTS && !self.truncated {
            self.kept.push(Vec::new());
        }
        let is_newest = index.checked_add(1) == Some(self.kept.len());
        let Some(argument) = self.kept.last_mut().filter(|_| is_newest) else {
            self.truncated = true;
            return;
        };
        let part = text(value);
        let kept = part.len().min(MAX_ARGUMENT_BYTES - self.bytes);
        argument.extend(&part[..kept]);
        self.bytes += kept;
        self.truncated |= kept < part.len();
    }
}

pub fn number<T: std::str::FromStr>(digits: &[u8]) -> Option<T> {
    str::from_utf8(digits).ok()?.parse().ok()
}

fn parse_radix(digits: &[u8], base: u32) -> u64 {
    str::from_utf8(digits)
        .ok()
        .and_then(|digits| u64::from_str_radix(digits, base).ok())
        .unwrap_or(0)
}

fn text(value: &[u8]) -> Vec<u8> {
    match value {
        [b'"', quoted @ .., b'"'] => quoted.to_vec(),
        b"(null)" => Vec::new(),
        _ => hex::decode(value).unwrap_or_else(|_| value.to_vec()),
    }
}
