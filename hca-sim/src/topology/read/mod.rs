//! Reads topology files.
//!
//! `source` turns bytes into lines, `noise` undoes what terminals and mail did to them, and
//! `syntax` says what each line states. `records` and `wiring` make a fabric of ibnetdiscover's
//! usual output and of ibsim's files; `report` makes one of `ibnetdiscover -p`, and
//! `link_list` of iblinkinfo's output and OpenSM's list. `json` needs none of them.

mod comment;
mod cursor;
mod json;
mod link_list;
mod link_syntax;
mod name;
mod noise;
mod port_rate;
mod records;
mod report;
mod report_syntax;
mod source;
mod syntax;
mod wiring;

use std::io;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use self::link_list::LinkList;
use self::records::Records;
use self::report::Report;
use self::source::SizeLimit;
use self::syntax::Line;
use super::error::{Location, Result};
use super::limits::{
    MAX_COMMAND_BYTES, MAX_COMMANDS, MAX_INCLUDE_DEPTH, MAX_INCLUDES, MAX_LINE_BYTES,
};
use super::text::{excerpt, printable};
use super::{Builder, Command, Topology, TopologyError};

impl Topology {
    /// Loads the output of ibnetdiscover or iblinkinfo, OpenSM's `opensm-subnet.lst`, an ibsim file
    /// or our JSON, whichever it is.
    ///
    /// # Errors
    ///
    /// If it cannot be read, is cut off, contradicts itself or is beyond a limit.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let mut reader = Reader::default();
        let file = whole_file(path.as_os_str().as_encoded_bytes());
        let text = reader.size_limit.read_file(path).map_err(|error| error.at(&file))?;
        reader.files.push(path.into());
        reader.open_files.push(identity(path));
        reader.parse(&text, &file, path.parent())
    }

    /// Like [`Topology::load`], from a stream. Messages call it `name`, and its includes are
    /// looked for in the working directory.
    ///
    /// # Errors
    ///
    /// As for [`Topology::load`].
    pub fn read(input: impl io::Read, name: &str) -> Result<Self> {
        let mut reader = Reader::default();
        let file = whole_file(name.as_bytes());
        let text = reader.size_limit.read(input).map_err(|error| error.at(&file))?;
        reader.parse(&text, &file, None)
    }
}

impl FromStr for Topology {
    type Err = TopologyError;

    fn from_str(text: &str) -> Result<Self> {
        Self::read(text.as_bytes(), "topology")
    }
}

#[derive(Default)]
struct Reader {
    builder: Builder,
    records: Records,
    report: Report,
    link_list: LinkList,
    commands: Vec<Command>,
    size_limit: SizeLimit,
    files: Vec<PathBuf>,
    open_files: Vec<PathBuf>,
    include_depth: usize,
    include_count: usize,
    has_exact_rates: bool,
}

impl Reader {
    fn parse(mut self, text: &[u8], file: &Location, directory: Option<&Path>) -> Result<Topology> {
        let Some(object) = json::object(text) else {
            self.read_lines(text, file, directory)?;
            return self.finish(file);
        };
        let read = json::read(object, &mut self.builder, file).and_then(|()| self.builder.build());
        Ok(Topology { files: self.files, ..read.map_err(|error| error.at(file))? })
    }

    fn read_lines(&mut self, text: &[u8], file: &Location, directory: Option<&Path>) -> Result<()> {
        let mut location = file.clone();
        // The start of a line that standard error broke into.
        let mut interrupted: Option<Vec<u8>> = None;
        for raw in source::lines(text) {
            location.line = Some(raw.number);
            if raw.text.len() > MAX_LINE_BYTES {
                let cause = format!("the line is longer than the limit of {MAX_LINE_BYTES} bytes");
                return Err(location.error(cause));
            }
            let joined = interrupted
                .take_if(|_| noise::diagnostic_start(raw.text) != Some(0))
                .map(|start| [&start, raw.text].concat());
            let cleaned = noise::clean(joined.as_deref().unwrap_or(raw.text));
            let text = noise::unquote(&cleaned);

            let line = syntax::parse(text);
            if let (Err(_) | Ok(Line::Unrecognized), None) = (&line, &joined)
                && let Some(at) = noise::diagnostic_start(text).filter(|&at| at > 0)
                && !matches!(syntax::parse(&text[..at]), Ok(Line::Unrecognized))
            {
                self.skip(&text[at..], &location);
                interrupted = Some(text[..at].to_vec());
                continue;
            }
            let line = line.map_err(|error| {
                let error =
                    error.with_hint(&format!("the line is `{}`", excerpt(text))).at(&location);
                if raw.ended { error } else { error.with_hint("the file seems cut off") }
            })?;
            match line {
                Line::Unrecognized => self.skip(text, &location),
                line => self
                    .apply(line, &location, raw.ended, directory)
                    .map_err(|error| error.at(&location))?,
            }
        }
        match interrupted {
            Some(start) => {
                Err(location.error(format!("the file is cut off at `{}`", excerpt(&start))))
            }
            None => Ok(()),
        }
    }

    fn apply(
        &mut self,
        line: Line<'_>,
        location: &Location,
        ended: bool,
        directory: Option<&Path>,
    ) -> Result<()> {
        match line {
            Line::Nothing | Line::Unrecognized => {}
            Line::Signature => self.records.set_generated(),
            Line::Origin(node, port) => self.records.set_origin(node, port),
            Line::ExactRates => self.has_exact_rates = true,
            Line::ExactDescription(exact) => {
                self.records.set_exact_description(&mut self.builder, exact);
            }
            Line::Setting(setting) => self.records.set(setting, location)?,
            Line::Node(node) => self.records.add_node(&mut self.builder, &node, location)?,
            Line::Port(port) => self.records.add_port(&mut self.builder, port, location, ended)?,
            Line::Alias(alias) => self.records.add_alias(&self.builder, &alias)?,
            Line::Row(row) => self.report.add_row(row, location)?,
            Line::DrPath(dr_path) => self.report.add_dr_path(dr_path, location)?,
            Line::Heading(heading) => self.link_list.set_heading(heading),
            Line::LinkRow(row) => self.link_list.add_row(*row, location)?,
            Line::Include(name) => self.include(name, directory)?,
            Line::Command(text) => self.keep_command(text, location)?,
        }
        let forms =
            [self.report.has_rows(), self.link_list.has_rows(), !self.builder.nodes.is_empty()];
        if forms.into_iter().filter(|&is_there| is_there).count() > 1 {
            return Err(TopologyError::new(
                "the file mixes node records, rows of `ibnetdiscover -p` or lists of links; keep one form",
            ));
        }
        Ok(())
    }

    fn skip(&mut self, text: &[u8], location: &Location) {
        let message = || format!("skipped, as it is not topology: `{}`", excerpt(text));
        self.builder.warnings.add(Some(location), message);
    }

    fn keep_command(&mut self, text: &[u8], location: &Location) -> Result<()> {
        if self.commands.len() == MAX_COMMANDS {
            return Err(location.error(format!("more than the limit of {MAX_COMMANDS} `do` lines")));
        }
        if text.len() > MAX_COMMAND_BYTES {
            let cause =
                format!("the command is longer than the limit of {MAX_COMMAND_BYTES} bytes");
            return Err(location.error(cause));
        }
        let text =
            String::from_utf8_lossy(&self.records.spell_out(&self.builder, text)).into_owned();
        self.commands.push(Command { text, location: location.clone() });
        Ok(())
    }

    fn include(&mut self, name: &[u8], directory: Option<&Path>) -> Result<()> {
        let refuse =
            |cause: &str| TopologyError::new(format!("include \"{}\": {cause}", excerpt(name)));
        let relative =
            Path::new(str::from_utf8(name).map_err(|_| refuse("the name is not UTF-8"))?);
        let beside = directory.map(|directory| directory.join(relative));
        let path = beside.as_deref().filter(|path| path.exists()).unwrap_or(relative);
        if !path.exists() {
            return Err(refuse("no such file beside this one or in the working directory"));
        }
        // A pipe or a terminal could block for ever.
        if !path.is_file() {
            return Err(refuse("not a regular file"));
        }
        let identity = identity(path);
        if self.open_files.contains(&identity) {
            return Err(refuse("the includes form a cycle"));
        }
        if self.include_depth == MAX_INCLUDE_DEPTH {
            return Err(refuse(&format!("nested deeper than the limit of {MAX_INCLUDE_DEPTH}")));
        }
        if self.include_count == MAX_INCLUDES {
            return Err(refuse(&format!("more than the limit of {MAX_INCLUDES} includes")));
        }
        let text = self.size_limit.read_file(path).map_err(|error| refuse(&error.to_string()))?;

        self.files.push(path.into());
        self.include_count += 1;
        self.include_depth += 1;
        self.open_files.push(identity);
        self.records.close();
        self.read_lines(&text, &whole_file(path.as_os_str().as_encoded_bytes()), path.parent())?;
        self.records.close();
        self.open_files.pop();
        self.include_depth -= 1;
        Ok(())
    }

    fn finish(mut self, file: &Location) -> Result<Topology> {
        let names = if self.report.has_rows() {
            self.report.finish(&mut self.builder, file)?;
            self.builder.is_measured = true;
            Vec::new()
        } else if self.link_list.has_rows() {
            self.link_list.finish(&mut self.builder, file)?;
            Vec::new()
        } else if self.builder.nodes.is_empty() {
            return Err(self.report.last_dr_path().or(self.records.unused_setting()).map_or_else(
                || file.error("no nodes: expected the output of ibnetdiscover or iblinkinfo, OpenSM's subnet list, an ibsim file or JSON"),
                |location| location.error("the file is cut off before its first node"),
            ));
        } else {
            self.records.finish(&mut self.builder)?
        };
        self.builder.is_measured &= !self.has_exact_rates;
        Ok(Topology { names, commands: self.commands, files: self.files, ..self.builder.build()? })
    }
}

fn whole_file(name: &[u8]) -> Location {
    Location { file: printable(name).into(), line: None }
}

fn identity(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| path.to_owned())
}
