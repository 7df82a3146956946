//! Turns the derived OpenAPI document into one from which working clients are generated.

use serde_json::{Value, json};

pub fn polish(document: &mut Value) {
    let schemas = document["components"]["schemas"].clone();
    merge_all_of(&mut document["components"]["schemas"], &schemas);
    document["components"]["securitySchemes"] =
        json!({"secret": {"type": "http", "scheme": "bearer"}});
    for (path, item) in document["paths"].as_object_mut().into_iter().flatten() {
        for (_, operation) in item.as_object_mut().into_iter().flatten() {
            operation["tags"] = json!([topic(path)]);
            operation["responses"]["default"] = json!({
                "description": "An error",
                "content": {"application/json": {"schema": {"$ref": "#/components/schemas/Problem"}}},
            });
            // Tools disagree on whether this is about one event or about the whole text.
            if let Some(events) = operation.pointer_mut("/responses/200/content/text~1event-stream")
            {
                events["schema"] = json!({});
            }
            let bodies =
                operation.pointer_mut("/requestBody/content").and_then(Value::as_object_mut);
            bodies.into_iter().flatten().for_each(|(_, body)| forbid_null(&mut body["schema"]));
        }
    }
}

/// An optional body may be absent, which is not the same as null.
fn forbid_null(schema: &mut Value) {
    let mut choices = schema["oneOf"].as_array().into_iter().flatten();
    if let Some(body) = choices.find(|choice| choice["type"] != "null").cloned() {
        *schema = body;
    }
}

/// Generators name a module after it.
fn topic(path: &str) -> &'static str {
    match path.split('/').nth(2) {
        Some("jobs" | "run" | "exec") => "jobs",
        Some("ports") => "ports",
        Some("snapshots" | "diff") => "snapshots",
        _ => "files",
    }
}

/// A tag or a flattened field is derived as `allOf`. Generators fail on that, and it is
/// never satisfied if one part refuses unknown fields.
fn merge_all_of(value: &mut Value, schemas: &Value) {
    if let Some(Value::Array(parts)) = value.as_object_mut().and_then(|map| map.remove("allOf")) {
        let (mut properties, mut required) = (serde_json::Map::new(), Vec::new());
        for part in &parts {
            let name = part["$ref"].as_str().and_then(|path| path.rsplit('/').next());
            let part = name.map_or(part, |name| &schemas[name]);
            properties.extend(part["properties"].as_object().cloned().unwrap_or_default());
            required.extend(part["required"].as_array().cloned().unwrap_or_default());
        }
        value["type"] = "object".into();
        value["properties"] = properties.into();
        value["required"] = required.into();
    }
    match value {
        Value::Object(map) => map.values_mut().for_each(|inner| merge_all_of(inner, schemas)),
        Value::Array(list) => list.iter_mut().for_each(|inner| merge_all_of(inner, schemas)),
        _ => {}
    }
}
