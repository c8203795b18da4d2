"""Where jobs come from. Each mode only feeds the one request path in serving/."""
