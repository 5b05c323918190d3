//! The commands that an open submission has not yet given to the driver.

use std::ops::Range;

use crate::driver::{Arguments, Command, Operation, Param, Route};

/// What is recorded beside a command.
#[derive(Clone, Copy)]
pub(crate) struct Note<'a> {
    /// The kernel's name, for error messages. It is empty unless the command is a launch.
    pub(crate) name: &'a str,
    /// The places in the launch queue that the command takes if it is issued by itself.
    pub(crate) places: usize,
    /// Whether the command is the first write of a new buffer, which until then holds an earlier
    /// buffer's contents.
    pub(crate) initialises: bool,
}

/// A list of commands, with copies of their arguments. Its vectors are reused, so recording
/// allocates nothing once they have grown.
#[derive(Default)]
pub(super) struct Record {
    entries: Vec<Entry>,
    /// The argument bytes of all commands. Each command's bytes start at a whole word, which keeps
    /// them aligned.
    words: Vec<u64>,
    params: Vec<Param>,
    names: String,
    /// A hash of which kernels are launched, and in what order. Arguments do not affect it.
    shape: u64,
}

/// One command, with where its data is in the record's shared vectors.
struct Entry {
    operation: Operation,
    first_word: usize,
    bytes: usize,
    params: Range<usize>,
    name: Range<usize>,
    note: Note<'static>,
}

/// Adds a `word` to a hash of a sequence.
pub(crate) fn mix(hash: u64, word: u64) -> u64 {
    (hash.rotate_left(5) ^ word).wrapping_mul(0x517c_c1b7_2722_0a95)
}

impl Record {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn shape(&self) -> u64 {
        self.shape
    }

    pub(super) fn push(&mut self, command: Command<'_>, note: Note<'_>) {
        let (bytes, list) = (command.arguments.all_bytes(), command.arguments.list());
        let first_word = self.words.len();
        self.entries.push(Entry {
            operation: command.operation,
            first_word,
            bytes: bytes.len(),
            params: self.params.len()..self.params.len() + list.len(),
            name: self.names.len()..self.names.len() + note.name.len(),
            note: Note { name: "", ..note },
        });
        self.words.resize(first_word + bytes.len().div_ceil(8), 0);
        bytemuck::cast_slice_mut(&mut self.words[first_word..])[..bytes.len()]
            .copy_from_slice(bytes);
        self.params.extend_from_slice(list);
        self.names.push_str(note.name);
        let kernel = match command.operation {
            Operation::Launch { id, .. } => id,
            _ => u64::MAX,
        };
        self.shape = mix(self.shape, kernel);
    }

    pub(super) fn command(&self, index: usize) -> Command<'_> {
        let entry = &self.entries[index];
        let bytes = &bytemuck::cast_slice(&self.words[entry.first_word..])[..entry.bytes];
        Command {
            operation: entry.operation,
            arguments: Arguments::new(bytes, &self.params[entry.params.clone()]),
        }
    }

    pub(super) fn note(&self, index: usize) -> Note<'_> {
        let entry = &self.entries[index];
        Note {
            name: &self.names[entry.name.clone()],
            ..entry.note
        }
    }

    /// Whether a chain could be faster than issuing the commands one by one. For a single command
    /// it is not. A record of nothing but copies is better left to the copy engine, which needs no
    /// multiprocessor.
    pub(super) fn is_worth_chaining(&self) -> bool {
        let is_kernel = |entry: &Entry| {
            !matches!(
                entry.operation,
                Operation::Copy {
                    route: Route::Either,
                    ..
                }
            )
        };
        self.len() > 1 && self.entries.iter().any(is_kernel)
    }

    pub(super) fn clear(&mut self) {
        self.entries.clear();
        self.words.clear();
        self.params.clear();
        self.names.clear();
        self.shape = 0;
    }
}
