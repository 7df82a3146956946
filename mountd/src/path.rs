//! Paths. Inside mountd they are relative to the workspace, whose root is the empty path.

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

#[derive(Debug, PartialEq, Eq)]
pub enum Place {
    Inside(String),
    /// The mount point or one of its ancestors.
    Enclosing,
    Outside,
}

/// Translates to and from paths on the wire, which are absolute.
pub struct MountPoint(String);

impl MountPoint {
    pub fn new(path: &str) -> Self {
        Self(path.trim_matches('/').to_owned())
    }

    pub fn is(&self, wire_path: &str) -> bool {
        normalise(wire_path).is_ok_and(|path| path == self.0)
    }

    pub fn to_wire(&self, path: &str) -> String {
        format!("/{}", join(&self.0, path).trim_end_matches('/'))
    }

    pub fn locate(&self, wire_path: &str) -> Result<Place, String> {
        if !wire_path.starts_with('/') {
            return Err("it must be absolute".into());
        }
        let path = normalise(wire_path)?;
        if path.is_empty() || prefixes(&self.0).any(|prefix| prefix == path) {
            return Ok(Place::Enclosing);
        }
        match path.strip_prefix(&self.0).and_then(|rest| rest.strip_prefix('/')) {
            Some(inside) => check_length(inside).map(|()| Place::Inside(inside.to_owned())),
            None => Ok(Place::Outside),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locates_wire_paths() {
        let mount = MountPoint::new("/srv/work");
        assert_eq!(mount.locate("/srv//work/./a/x/../b/"), Ok(Place::Inside("a/b".into())));
        for enclosing in ["/", "/srv", "/srv/work/"] {
            assert_eq!(mount.locate(enclosing), Ok(Place::Enclosing));
        }
        for outside in ["/srv/worker", "/srv/work/../etc", "/sr"] {
            assert_eq!(mount.locate(outside), Ok(Place::Outside));
        }
        for bad in ["", "a", "/..", "/srv/work/a\0", &format!("/srv/work/{}", "n".repeat(256))] {
            assert!(mount.locate(bad).is_err(), "{bad:?}");
        }
        assert_eq!(mount.to_wire(""), "/srv/work");
        assert_eq!(mount.to_wire("a/b"), "/srv/work/a/b");
    }
}
