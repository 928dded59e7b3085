//! Edits a config file, and leaves every other byte of it as its author wrote it.

use std::{
    fs::{self, File},
    io::{self, Seek, SeekFrom, Write},
    ops::Range,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use encoding_rs::{Encoding, UTF_8};
use toml::{Value, de::DeTable};

use super::folder_of;
use crate::{
    config::{self, Settings, text},
    os,
};

/// A config file, locked against other editors like us. One that did not exist is removed again unless
/// it is saved.
pub struct Document {
    path: PathBuf,
    file: File,
    on_disk: Vec<u8>,
    draft: Vec<u8>,
    is_new: bool,
}

impl Document {
    pub fn open(path: &Path) -> Result<Self> {
        Self::lock(path).with_context(|| format!("cannot write {} (are you root?)", path.display()))
    }

    fn lock(path: &Path) -> io::Result<Self> {
        if !folder_of(path).exists() {
            fs::create_dir_all(folder_of(path))?;
            os::let_all_read(folder_of(path))?;
        }
        let is_new = !path.exists();
        let file = (File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false))
        .open(path)?;
        file.lock()?;
        let on_disk = text::read_from(&file)?;
        let draft = match Encoding::for_bom(&on_disk) {
            Some((encoding, _)) if encoding != UTF_8 => {
                encoding.decode(&on_disk).0.as_bytes().into()
            }
            _ => on_disk.clone(),
        };
        Ok(Self {
            path: path.into(),
            file,
            is_new: is_new && on_disk.is_empty(),
            on_disk,
            draft,
        })
    }

    /// What the draft says, unless it holds nothing but comments.
    pub fn settings(&self) -> Result<Option<Settings>> {
        if DeTable::parse(&self.skeleton()).is_ok_and(|table| table.get_ref().is_empty()) {
            return Ok(None);
        }
        let settings = config::parse_in(&self.draft, folder_of(&self.path));
        Ok(Some(
            settings.with_context(|| self.path.display().to_string())?,
        ))
    }

    pub fn append(&mut self, lines: &str) {
        let is_open = self.draft.last().is_some_and(|&byte| byte != b'\n');
        let end = self.draft.len();
        self.splice(
            end..end,
            &format!("{}{lines}", if is_open { "\n" } else { "" }),
        );
    }

    /// Gives a top-level key this value.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) -> Result<()> {
        let (text, value) = (self.skeleton(), value.into());
        match (self.span_of(key)?, self.span_of("role")?) {
            (Some(span), _) if text[span.clone()].starts_with("[[") => {
                bail!(
                    "{} has [[{key}]] tables; change them by hand",
                    self.path.display()
                )
            }
            (Some(span), _) => self.splice(span, &value.to_string()),
            // The role stands above every table.
            (None, role) => {
                let after = role.context("the role is missing")?.end;
                let end = text[after..].find('\n').map_or(text.len(), |at| after + at);
                self.splice(end..end, &format!("\n{key} = {value}"));
            }
        }
        Ok(())
    }

    /// Adds a table to the array of that name.
    pub fn push(&mut self, name: &str, fields: &[(&str, &str)]) -> Result<()> {
        let fields = fields
            .iter()
            .map(|&(key, value)| format!("{key} = {}", Value::from(value)));
        let fields: Vec<_> = fields.collect();
        match self.span_of(name)? {
            Some(Range { start, .. }) if !self.draft[start..].starts_with(b"[[") => {
                self.splice(
                    start + 1..start + 1,
                    &format!("{{ {} }}, ", fields.join(", ")),
                );
            }
            _ => self.append(&format!("\n[[{name}]]\n{}\n", fields.join("\n"))),
        }
        Ok(())
    }

    /// Writes in place, which keeps the file's owner, mode and links, and only from the first change on.
    pub fn save(mut self) -> Result<()> {
        self.settings()?;
        let same = self.on_disk.iter().zip(&self.draft);
        let same = same.take_while(|(old, new)| old == new).count();
        let write = |bytes: &[u8]| {
            (&self.file).seek(SeekFrom::Start(same as u64))?;
            (&self.file).write_all(&bytes[same..])?;
            self.file.set_len(bytes.len() as u64)?;
            self.file.sync_all()
        };
        (write(&self.draft).inspect_err(|_| drop(write(&self.on_disk))))
            .with_context(|| format!("cannot write {}", self.path.display()))?;
        self.is_new = false;
        if self.on_disk.is_empty() {
            os::let_all_read(&self.path)?;
        }
        Ok(())
    }

    /// ASCII with the draft's structure and offsets, whatever its comments' encoding and its line ends.
    fn skeleton(&self) -> String {
        let plain = |&byte: &u8| match byte {
            b'\r' => '\n',
            0x80.. => ' ',
            _ => byte.into(),
        };
        self.draft.iter().map(plain).collect()
    }

    fn span_of(&self, key: &str) -> Result<Option<Range<usize>>> {
        let text = self.skeleton();
        let table = DeTable::parse(&text).ok();
        let table = table.with_context(|| format!("cannot edit {}", self.path.display()))?;
        Ok(table.get_ref().get(key).map(toml::Spanned::span))
    }

    fn splice(&mut self, range: Range<usize>, text: &str) {
        let text = match self.draft.windows(2).any(|pair| pair == b"\r\n") {
            true => text.replace('\n', "\r\n"),
            false => text.into(),
        };
        self.draft.splice(range, text.bytes());
    }
}

impl Drop for Document {
    fn drop(&mut self) {
        if self.is_new {
            fs::remove_file(&self.path).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn edited(before: &[u8]) -> Vec<u8> {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("config");
        fs::write(&path, before).unwrap();
        let mut document = Document::open(&path).unwrap();
        document.set("listen", "[::]:1").unwrap();
        (document.push("client", &[("name", "n"), ("key_file", "k")])).unwrap();
        document.save().unwrap();
        fs::read(path).unwrap()
    }

    #[test]
    fn only_the_edits_change() {
        let client = "\n[[client]]\nname = \"n\"\nkey_file = \"k\"\n";
        for (before, after) in [
            (
                "# mine\nlisten  = 9 # why\nrole = 'server'",
                format!("# mine\nlisten  = \"[::]:1\" # why\nrole = 'server'\n{client}"),
            ),
            (
                "\u{feff}role = 'server' # é\r\n[[client]]\r\nname = 'ü'\r\nkey_file = 'a'\r\n",
                format!("\u{feff}role = 'server' # é\nlisten = \"[::]:1\"\n[[client]]\nname = 'ü'\nkey_file = 'a'\n{client}")
                    .replace('\n', "\r\n"),
            ),
            (
                "role = 'server'\nlisten = 9\nclient = []\n",
                "role = 'server'\nlisten = \"[::]:1\"\nclient = [{ name = \"n\", key_file = \"k\" }, ]\n".into(),
            ),
        ] {
            assert_eq!(String::from_utf8(edited(before.as_bytes())).unwrap(), after);
        }
        assert!(edited(b"# caf\xe9\nrole = 'server'\n").starts_with(b"# caf\xe9\nrole"));
        let utf16 = "\u{feff}# é\nrole = 'server'\n".encode_utf16();
        let utf16: Vec<_> = utf16.flat_map(u16::to_le_bytes).collect();
        assert!(edited(&utf16).starts_with("# é\nrole = 'server'\nlisten".as_bytes()));
    }
}
