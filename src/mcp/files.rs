//! The tools for files.

use std::sync::Arc;

use hyper::Method;
use rpcd::api::{
    Code, EditRequest, EditResult, FileInfo, FileKind, Lines, ListEntry, Page, Replacement,
    SearchMatch, SearchResult,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::tool::{Answer, Effect, Session, Tool, escaped, fitting, parameter};
use crate::client::read_json;

const READ_LINES: u64 = 2000;
const LINE_BYTES: usize = 2000;
const LIST_ENTRIES: u32 = 500;

pub fn tools() -> Vec<Tool> {
    let tools = [
        Tool::new(
            "read",
            Effect::Reads,
            "Read a text file. Each line comes after its number and a tab, which are not in the file.",
            read,
        ),
        Tool::new(
            "write",
            Effect::Changes,
            "Create a file and its directories, or replace all of a file. For a part, use edit.",
            write,
        ),
        Tool::new(
            "edit",
            Effect::Changes,
            "Replace exact text in a file. If the text is absent or occurs twice, nothing changes.",
            edit,
        ),
        Tool::new("list", Effect::Reads, "List a directory, or find files by name.", list),
        Tool::new(
            "search",
            Effect::Reads,
            "Search the lines of text files, as ripgrep does. Gives path:line:text.",
            search,
        ),
    ];
    tools.map(|tool| tool.advising(advise)).into()
}

fn advise(code: Code) -> &'static str {
    match code {
        Code::NotFound => "Use list to find the right path.",
        Code::TextNotFound => "Read the file again, and copy the text without the line numbers.",
        Code::TextAmbiguous => "Put more of the lines around it in 'old', or set all=true.",
        Code::Conflict => "Use list to see what is there, or exec for what is not a text file.",
        Code::Forbidden => {
            "Use exec to look at its permissions, or for a path outside the workspace."
        }
        _ => "",
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Read {
    path: String,
    /// The number of the first line. Default: 1.
    start: Option<u64>,
    /// How many lines. Default: up to 2000.
    count: Option<u64>,
}

async fn read(session: Arc<Session>, Read { path, start, count }: Read) -> Answer {
    let (start, count) = (start.unwrap_or(1), count.unwrap_or(READ_LINES));
    let path = format!("/api/lines/{}?start={start}&count={count}", escaped(&path));
    let Lines { text, total, .. } = session.client.get(&path).await?;
    let numbered = |(line, number): (&str, u64)| {
        let kept = &line[..line.floor_char_boundary(LINE_BYTES)];
        let cut = if kept.len() < line.len() { "[line cut; use exec for the rest]" } else { "" };
        format!("{number}\t{kept}{cut}\n")
    };
    let (text, shown) = fitting(text.lines().zip(start..).map(numbered));
    Ok(match start + shown as u64 {
        _ if shown == 0 => format!("The file has {total} lines."),
        next if next <= total => format!("{text}[{total} lines in all; go on with start={next}]"),
        _ => text,
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Write {
    path: String,
    content: String,
}

async fn write(session: Arc<Session>, Write { path, content }: Write) -> Answer {
    let url = format!("/api/files/{}?follow=true", escaped(&path));
    let file: FileInfo =
        read_json(session.client.send(Method::PUT, &url, content.into()).await?).await?;
    Ok(format!("Wrote {} bytes to {path}.", file.size))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Edit {
    path: String,
    /// The text to replace, with its indentation.
    old: String,
    new: String,
    /// Replace every occurrence.
    #[serde(default)]
    all: bool,
}

async fn edit(session: Arc<Session>, Edit { path, old, new, all }: Edit) -> Answer {
    let request = EditRequest { edits: vec![Replacement { old, new, all }] };
    let answer = session.client.post(&format!("/api/edit/{}", escaped(&path)), &request).await?;
    let EditResult { replacements, .. } = read_json(answer).await?;
    Ok(format!("Replacements in {path}: {replacements}."))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct List {
    /// A directory. Default: the workspace.
    path: Option<String>,
    /// Only what matches, such as `*.py` or `src/**/test_*`.
    glob: Option<String>,
    /// Also list all that is below. Default: only with a glob.
    recursive: Option<bool>,
    /// Also list what .gitignore names. Default: unless it is recursive.
    ignored: Option<bool>,
    /// Go on after this path, as the last answer said.
    after: Option<String>,
}

async fn list(session: Arc<Session>, list: List) -> Answer {
    let recursive = list.recursive.unwrap_or(list.glob.is_some());
    let path = format!(
        "/api/list/{}?limit={LIST_ENTRIES}&recursive={recursive}&gitignore={}{}{}",
        escaped(&list.path.unwrap_or_default()),
        !list.ignored.unwrap_or(!recursive),
        parameter("glob", list.glob),
        parameter("after", list.after),
    );
    let Page { entries, next, omitted } = session.client.get(&path).await?;
    let line = |ListEntry { path, info }: &ListEntry| match (info.kind, &info.target) {
        (FileKind::Dir, _) => format!("{path}/\n"),
        (_, Some(target)) => format!("{path} -> {target}\n"),
        _ => format!("{path}\t{} bytes\n", info.size),
    };
    let (mut text, shown) = fitting(entries.iter().map(line));
    let next = if shown < entries.len() { Some(entries[shown - 1].path.clone()) } else { next };
    match next {
        Some(next) => text += &format!("[there are more; go on with after={next:?}]\n"),
        None if shown == 0 => text += "Nothing is listed.\n",
        None => {}
    }
    Ok(text + &unread(omitted))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Search {
    /// A regular expression, which matches within one line.
    pattern: String,
    /// A directory or a file. Default: the workspace.
    path: Option<String>,
    /// Only files that match, such as `*.py`. With `!` in front, only those that do not.
    glob: Option<String>,
    /// The pattern is plain text.
    #[serde(default)]
    literal: bool,
    #[serde(default)]
    ignore_case: bool,
    /// Also search what .gitignore names.
    #[serde(default)]
    ignored: bool,
    /// Lines to show before and after each match.
    context: Option<u32>,
    /// The most matches to give. Default: 100.
    limit: Option<u32>,
}

async fn search(session: Arc<Session>, search: Search) -> Answer {
    let query = [
        parameter("literal", [search.literal]),
        parameter("ignoreCase", [search.ignore_case]),
        parameter("gitignore", [!search.ignored]),
        parameter("path", search.path),
        parameter("glob", search.glob),
        parameter("context", search.context),
        parameter("limit", search.limit),
    ];
    let path = format!("/api/search?pattern={}{}", escaped(&search.pattern), query.concat());
    let SearchResult { matches, truncated, skipped } = session.client.get(&path).await?;
    let (mut text, shown) = fitting(matches.iter().map(lines_of));
    if truncated || shown < matches.len() {
        text += "[there are more; narrow the pattern, the path or the glob]\n";
    } else if shown == 0 {
        text += if search.ignored { "No match.\n" } else { "No match outside ignored files.\n" };
    }
    Ok(text + &unread(skipped))
}

fn lines_of(SearchMatch { path, line, text, before, after }: &SearchMatch) -> String {
    let texts = before.iter().chain([text]).chain(after);
    let numbered = texts.zip(line.saturating_sub(before.len() as u64)..).map(|(text, number)| {
        let mark = if number == *line { ':' } else { '-' };
        format!("{path}{mark}{number}{mark}{text}\n")
    });
    numbered.collect()
}

fn unread(count: u64) -> String {
    match count {
        0 => String::new(),
        _ => format!("[{count} could not be read; use exec to look at them]\n"),
    }
}
