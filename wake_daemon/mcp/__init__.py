"""The MCP server: one set of tools, over standard input and output or over HTTP."""
