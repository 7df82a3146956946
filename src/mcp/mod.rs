//! `computerd mcp`: the Model Context Protocol on stdio, as a client of the HTTP API.

mod files;
mod jobs;
mod snapshots;
mod tool;

use std::process::ExitCode;
use std::sync::Arc;

use clap::Args;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CallToolResult, ContentBlock, Implementation,
    ListToolsResult, PaginatedRequestParams, ServerCapabilities, ServerConfig,
};
use rmcp::service::{RequestContext, ServerInitializeError};
use rmcp::{ErrorData, RoleServer, ServerHandler, ServiceExt};
use tokio::io::BufReader;

use self::tool::{Session, Tool};
use crate::client::Target;

const INSTRUCTIONS: &str = "These tools work in a sandbox's workspace, and not on the user's own \
    machine. Paths are relative to the workspace, or absolute and inside it.";

#[derive(Args)]
pub struct Mcp {
    #[command(flatten)]
    target: Target,
}

impl Mcp {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        let server = Server {
            session: Arc::new(Session::new(self.target.client()?)),
            tools: [jobs::tools(), files::tools(), snapshots::tools()]
                .into_iter()
                .flatten()
                .collect(),
        };
        rpcd::block_on(async {
            // Each read waits for another thread, and a request may hold a whole file.
            let stdin = BufReader::with_capacity(256 << 10, tokio::io::stdin());
            match server.serve((stdin, tokio::io::stdout())).await {
                Err(ServerInitializeError::ConnectionClosed(_)) => {}
                service => drop(service?.waiting().await?),
            }
            Ok(ExitCode::SUCCESS)
        })
    }
}

struct Server {
    session: Arc<Session>,
    tools: Vec<Tool>,
}

impl ServerHandler for Server {
    fn get_info(&self) -> ServerConfig {
        ServerConfig::new(ServerCapabilities::builder().enable_tools().build())
            .with_server_info(Implementation::new("computerd", env!("CARGO_PKG_VERSION")))
            .with_instructions(INSTRUCTIONS)
    }

    async fn list_tools(
        &self,
        _: Option<PaginatedRequestParams>,
        _: RequestContext<RoleServer>,
    ) -> Result<ListToolsResult, ErrorData> {
        let tools = self.tools.iter().map(|tool| tool.description.clone());
        Ok(ListToolsResult::with_all_items(tools.collect()))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: RequestContext<RoleServer>,
    ) -> Result<CallToolResponse, ErrorData> {
        let unknown = || ErrorData::invalid_params(format!("no tool {:.80?}", request.name), None);
        let tool = self.tools.iter().find(|tool| tool.description.name == request.name);
        let arguments = request.arguments.unwrap_or_default().into();
        let call = tool.ok_or_else(unknown)?.call(self.session.clone(), arguments);
        let result = match context.ct.run_until_cancelled(call).await {
            Some(Ok(text)) => CallToolResult::success(vec![ContentBlock::text(text)]),
            Some(Err(text)) => CallToolResult::error(vec![ContentBlock::text(text)]),
            None => CallToolResult::error(vec![ContentBlock::text("cancelled")]),
        };
        Ok(result.into())
    }
}
