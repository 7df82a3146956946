//! Paths. They are relative to the workspace, whose root is the empty path.

pub const MAX_NAME_BYTES: usize = 255;
pub const MAX_PATH_BYTES: usize = 4095;

pub fn split(path: &str) -> (&str, &str) {
    path.rsplit_once('/').unwrap_or(("", path))
}

pub fn join(dir: &str, name: &str) -> String {
    if dir.is_empty() { name.to_owned() } else { format!("{dir}/{name}") }
}

pub fn join_bytes(dir: &[u8], name: &[u8]) -> Vec<u8> {
    if dir.is_empty() { name.to_vec() } else { [dir, name].join(&b'/') }
}

/// The paths from the top down to `path` itself, without the root.
pub fn prefixes(path: &str) -> impl Iterator<Item = &str> {
    let ends = path.match_indices('/').map(|(end, _)| end).chain([path.len()]);
    ends.map(|end| &path[..end]).filter(|prefix| !prefix.is_empty())
}

/// The directories above `path`, from the top down, without the root.
pub fn ancestors(path: &str) -> impl Iterator<Item = &str> {
    prefixes(split(path).0)
}

/// Holds exactly the paths below `dir`, in the order of bytes.
pub fn below(dir: &str) -> std::ops::Range<String> {
    // '0' follows '/', and no name is made of more than 63 such characters.
    match dir {
        "" => "\0".into()..char::MAX.to_string().repeat(64),
        _ => format!("{dir}/")..format!("{dir}0"),
    }
}

/// Resolves `.`, `..` and empty segments. The error says what is wrong with the path.
pub fn normalise(path: &str) -> Result<String, String> {
    if path.contains('\0') {
        return Err("it contains a NUL character".into());
    }
    let mut segments = Vec::new();
    for segment in path.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop().ok_or("it leads above the root")?),
            name => segments.push(name),
        }
    }
    Ok(segments.join("/"))
}

pub fn check_length(path: &str) -> Result<(), String> {
    if let Some(name) = path.split('/').find(|name| name.len() > MAX_NAME_BYTES) {
        return Err(format!("a name has {} bytes, and the limit is {MAX_NAME_BYTES}", name.len()));
    }
    if path.len() > MAX_PATH_BYTES {
        return Err(format!("it has {} bytes, and the limit is {MAX_PATH_BYTES}", path.len()));
    }
    Ok(())
}
