//! The files of `--pcap` and `--stats`. Opening one changes nothing that was there.

use std::cell::RefCell;
use std::fs::{self, File, Metadata};
use std::io::{self, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rustix::fs::{FlockOperation, OFlags};
use rustix::io::Errno;

use crate::output::{Interruptible, warning};
use crate::signals;

/// The same for every name of a file.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct FileId(u64, u64);

impl FileId {
    /// `None` for a pipe, a terminal and the like, which hold nothing to overwrite.
    fn new(file: &Metadata) -> Option<Self> {
        (file.is_file() || file.file_type().is_block_device()).then(|| Self(file.dev(), file.ino()))
    }

    pub(crate) fn at(path: &Path) -> Option<Self> {
        Self::new(&fs::metadata(path).ok()?)
    }

    pub(crate) fn of(file: impl AsFd) -> Option<Self> {
        Self::new(&File::from(file.as_fd().try_clone_to_owned().ok()?).metadata().ok()?)
    }
}

pub(crate) struct OutputFile {
    pub(crate) path: PathBuf,
    file: File,
    state: RefCell<State>,
}

enum State {
    /// Made by us at this path, and removed again unless it is committed.
    New(PathBuf),
    /// It has contents, so what is written waits in a temporary file.
    Old(Option<File>),
    Committed,
}

fn open(path: &Path) -> Result<File> {
    let mut options = File::options();
    // A blocking open of a FIFO would wait for its reader through any signal.
    options.write(true).create(true).custom_flags(OFlags::NONBLOCK.bits().cast_signed());
    let is_fifo = fs::metadata(path).is_ok_and(|found| found.file_type().is_fifo());
    loop {
        match options.open(path) {
            Err(error) if is_fifo && Errno::from_io_error(&error) == Some(Errno::NXIO) => {
                std::thread::sleep(Duration::from_millis(20));
                signals::check()?;
            }
            opened => return Ok(opened?),
        }
    }
}

impl OutputFile {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let id = FileId::at(path);
        let (stdout, stderr) = (io::stdout(), io::stderr());
        let is_it = |stream: &_| id.is_some() && FileId::of(stream) == id;
        let (file, state) = if let Some(stream) =
            [stdout.as_fd(), stderr.as_fd()].into_iter().find(is_it)
        {
            // Opened again, it would have an offset of its own and overwrite the stream's text.
            (stream.try_clone_to_owned()?.into(), State::Committed)
        } else {
            let is_new = !path.exists();
            let file = open(path).with_context(|| format!("cannot create {}", path.display()))?;
            let state = match file.metadata()?.len() {
                _ if is_new => State::New(path.canonicalize()?),
                0 => State::Committed,
                _ => State::Old(None),
            };
            (file, state)
        };
        Ok(Self { path: path.into(), file, state: state.into() })
    }

    pub(crate) fn id(&self) -> Option<FileId> {
        FileId::of(&self.file)
    }

    /// Keeps another `hca-sim` from writing into the same file.
    pub(crate) fn lock(&self) -> Result<()> {
        let lock = || rustix::fs::flock(&self.file, FlockOperation::NonBlockingLockExclusive);
        ensure!(
            self.id().is_none() || lock() != Err(Errno::WOULDBLOCK),
            "another process is writing {}; name another file",
            self.path.display()
        );
        Ok(())
    }

    /// Replaces the old contents with what has been written. Later writes go straight to the file.
    pub(crate) fn commit(&self) -> io::Result<()> {
        if let State::Old(held) = self.state.replace(State::Committed) {
            self.file.set_len(0)?;
            if let Some(mut held) = held {
                held.rewind()?;
                io::copy(&mut held, &mut &self.file)?;
            }
        }
        Ok(())
    }

    pub(crate) fn write(&self, bytes: &[u8]) -> io::Result<()> {
        match &mut *self.state.borrow_mut() {
            State::Old(Some(held)) => held.write_all(bytes),
            State::Old(held) => held.insert(tempfile::tempfile()?).write_all(bytes),
            _ => Interruptible(&self.file).write_all(bytes),
        }
    }

    pub(crate) fn cannot_write(&self) -> String {
        format!("cannot write {}", self.path.display())
    }
}

impl Drop for OutputFile {
    fn drop(&mut self) {
        if let State::New(path) = self.state.get_mut() {
            let _ = fs::remove_file(path);
        }
    }
}

/// What the fabric writes its capture to. It tells of a failure at once, since a server may run
/// for days.
pub(crate) struct CaptureWriter(pub(crate) Option<Rc<OutputFile>>);

impl Write for CaptureWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let file = self.0.take().ok_or(io::ErrorKind::BrokenPipe)?;
        file.write(bytes).inspect_err(|error| {
            warning!("{}: {error}; the capture ends here", file.cannot_write());
        })?;
        self.0 = Some(file);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
