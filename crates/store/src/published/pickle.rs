//! Reads the pickle in a file of `torch.save` as plain data.
//!
//! A pickle is a program for a stack machine, which Python lets call any function. Here a call is
//! only recorded, so a file can run nothing. Objects refer to each other by index, so no nesting or
//! repetition in a file can make memory grow faster than its length.

use std::collections::HashMap;

/// An index into [`Pickle::objects`].
pub(super) type Id = usize;

pub(super) enum Object {
    Int(usize),
    Text(String),
    /// A function or a class, by its name without its module.
    Global(String),
    /// A tuple or a list.
    Sequence(Vec<Id>),
    /// Keys and values in turn.
    Dict(Vec<Id>),
    Call {
        function: Id,
        arguments: Id,
    },
    /// A reference to something outside the pickle, which for PyTorch is a tensor's storage.
    Persistent(Id),
    /// Anything that no tensor depends on, such as a float or `None`.
    Other,
}

pub(super) struct Pickle {
    pub objects: Vec<Object>,
    pub root: Id,
}

#[derive(Default)]
struct Machine<'a> {
    program: &'a [u8],
    objects: Vec<Object>,
    stack: Vec<Id>,
    /// The stack's height at each open mark.
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl Pickle {
    /// `None` if the pickle is damaged, or has instructions that no state dict needs.
    pub(super) fn parse(program: &[u8]) -> Option<Self> {
        let mut machine = Machine {
            program,
            ..Machine::default()
        };
        loop {
            match machine.take(1)?[0] {
                b'.' => {
                    return Some(Self {
                        root: machine.stack.pop()?,
                        objects: machine.objects,
                    });
                }
                opcode => machine.execute(opcode)?,
            }
        }
    }
}

impl<'a> Machine<'a> {
    /// The opcodes are those of Python's `pickletools`, named in the comments.
    fn execute(&mut self, opcode: u8) -> Option<()> {
        match opcode {
            0x80 => self.skip(1)?,                     // PROTO
            0x95 => self.skip(8)?,                     // FRAME
            b'(' => self.marks.push(self.stack.len()), // MARK

            b'K' => self.push_int(1)?, // BININT1
            b'M' => self.push_int(2)?, // BININT2
            b'J' => self.push_int(4)?, // BININT
            // LONG1
            0x8a => {
                let len = self.number(1)?;
                self.push_int(len)?;
            }
            b'X' => self.push_text(4)?,                     // BINUNICODE
            0x8c => self.push_text(1)?,                     // SHORT_BINUNICODE
            b'N' | 0x88 | 0x89 => self.push(Object::Other), // NONE, NEWTRUE, NEWFALSE
            // BINFLOAT
            b'G' => {
                self.skip(8)?;
                self.push(Object::Other);
            }

            b')' | b']' => self.push(Object::Sequence(Vec::new())), // EMPTY_TUPLE, EMPTY_LIST
            b'}' => self.push(Object::Dict(Vec::new())),            // EMPTY_DICT
            // TUPLE, TUPLE1, TUPLE2, TUPLE3
            b't' | 0x85..=0x87 => {
                let items = if opcode == b't' {
                    self.pop_to_mark()?
                } else {
                    self.pop(usize::from(opcode - 0x84))?
                };
                self.push(Object::Sequence(items));
            }
            // APPEND, SETITEM, APPENDS, SETITEMS
            b'a' | b's' | b'e' | b'u' => {
                let added = match opcode {
                    b'a' => self.pop(1)?,
                    b's' => self.pop(2)?,
                    _ => self.pop_to_mark()?,
                };
                if let Object::Sequence(items) | Object::Dict(items) =
                    &mut self.objects[*self.stack.last()?]
                {
                    items.extend(added);
                }
            }

            b'q' | b'r' | 0x94 => self.remember(opcode)?, // BINPUT, LONG_BINPUT, MEMOIZE
            // BINGET, LONG_BINGET
            b'h' | b'j' => {
                let key = self.number(if opcode == b'h' { 1 } else { 4 })?;
                self.stack.push(*self.memo.get(&key)?);
            }

            // GLOBAL
            b'c' => {
                let _module = self.line()?;
                let name = self.line()?;
                self.push(Object::Global(name));
            }
            // STACK_GLOBAL
            0x93 => {
                let name = self.pop(2)?[1];
                match &self.objects[name] {
                    Object::Text(name) if name.len() < 256 => {
                        self.push(Object::Global(name.clone()))
                    }
                    _ => return None,
                }
            }
            b'R' | 0x81 => self.call()?, // REDUCE, NEWOBJ
            // BINPERSID
            b'Q' => {
                let description = self.stack.pop()?;
                self.push(Object::Persistent(description));
            }
            // BUILD sets an object's attributes, which hold no weights.
            b'b' => drop(self.pop(1)?),
            _ => return None,
        }
        Some(())
    }

    fn call(&mut self) -> Option<()> {
        let arguments = self.stack.pop()?;
        let function = self.stack.pop()?;
        let object = match &self.objects[function] {
            Object::Global(name) if name == "OrderedDict" => Object::Dict(Vec::new()),
            _ => Object::Call {
                function,
                arguments,
            },
        };
        self.push(object);
        Some(())
    }

    fn remember(&mut self, opcode: u8) -> Option<()> {
        let key = match opcode {
            b'q' => self.number(1)?,
            b'r' => self.number(4)?,
            _ => self.memo.len(),
        };
        self.memo.insert(key, *self.stack.last()?);
        Some(())
    }

    fn push(&mut self, object: Object) {
        self.stack.push(self.objects.len());
        self.objects.push(object);
    }

    /// Sizes and offsets are never negative, and a negative number of `len` bytes reads as one that is too large.
    fn push_int(&mut self, len: usize) -> Option<()> {
        let object = if len <= 6 {
            Object::Int(self.number(len)?)
        } else {
            self.skip(len)?;
            Object::Other
        };
        self.push(object);
        Some(())
    }

    /// Text whose length stands in the next `prefix_len` bytes.
    fn push_text(&mut self, prefix_len: usize) -> Option<()> {
        let len = self.number(prefix_len)?;
        let text = String::from_utf8_lossy(self.take(len)?).into_owned();
        self.push(Object::Text(text));
        Some(())
    }

    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        let start = self.stack.len().checked_sub(count)?;
        Some(self.stack.split_off(start))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let height = self.marks.pop()?;
        self.pop(self.stack.len().checked_sub(height)?)
    }

    fn take(&mut self, len: usize) -> Option<&'a [u8]> {
        let (taken, rest) = self.program.split_at_checked(len)?;
        self.program = rest;
        Some(taken)
    }

    fn skip(&mut self, len: usize) -> Option<()> {
        self.take(len).map(drop)
    }

    /// A little-endian number of `len` bytes.
    fn number(&mut self, len: usize) -> Option<usize> {
        let bytes = self.take(len)?.iter().rev();
        Some(bytes.fold(0, |number, &byte| number << 8 | usize::from(byte)))
    }

    fn line(&mut self) -> Option<String> {
        let len = self.program.iter().position(|&byte| byte == b'\n')?;
        let line = self.take(len + 1)?;
        Some(String::from_utf8_lossy(&line[..len]).into_owned())
    }
}

#[test]
fn no_change_of_one_byte_makes_parsing_panic() {
    // This is `pickle.dumps({"a": (1, 300)}, 2)`.
    let program = b"\x80\x02}q\x00X\x01\x00\x00\x00aq\x01K\x01M,\x01\x86q\x02s.";
    let pickle = Pickle::parse(program).unwrap();
    assert!(matches!(&pickle.objects[pickle.root], Object::Dict(items) if items.len() == 2));

    for at in 0..program.len() {
        assert!(Pickle::parse(&program[..at]).is_none());
        for byte in 0..=u8::MAX {
            let mut changed = *program;
            changed[at] = byte;
            let _ = Pickle::parse(&changed);
        }
    }
}
