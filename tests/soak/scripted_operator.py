"""The scripted operator, who acts only on the text that arrives at the alert webhook."""

import re
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

from .checks import parse_alerts
from .records import Post


class Operator(HTTPServer):
    def __init__(self, team, records):
        listener = team.sandbox.create_listener()
        super().__init__(listener.getsockname(), _Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        self.url = f"http://127.0.0.1:{listener.getsockname()[1]}/alerts"
        self._team, self._records = team, records
        self._executor, self._actions = ThreadPoolExecutor(1), []

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception_info):
        self.shutdown()
        self.server_close()
        self._executor.shutdown(cancel_futures=True)

    def receive_post(self, post):
        self._records.inbox.append(post)
        for alert in parse_alerts([post]):
            self._actions.append(self._executor.submit(self._handle_alert, alert))

    def raise_action_errors(self):
        for action in list(self._actions):
            if action.done():
                action.result()

    def _handle_alert(self, alert):
        team, agent = self._team, alert.agent
        # The log of faults only replaces a look at the screen, for an alert whose cause has ended.
        if alert.kind == "blocked" and self._records.list_open_faults(agent, "dialog"):
            harness = team.attach_harness(agent)
            harness.wait_for_dialog()
            harness.approve_dialog()
            self._records.end_faults(agent, "dialog")
        elif alert.kind == "limited" and self._records.list_open_faults(agent, "usage-limit"):
            team.attach_harness(agent).dismiss_usage_limit_dialog()
            self._records.end_faults(agent, "usage-limit")  # the provider accepts requests again
            team.product.run_command(*re.search(r"`wake-daemon (.*?)`", alert.text)[1].split())
        elif alert.kind == "gone":
            harness = team.harnesses[agent]
            if "tmux attach" not in alert.text and harness.terminal.is_at_shell():
                harness.resume()
                self._records.end_faults(agent, "harness-kill")


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        text = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.server.receive_post(Post(time.time(), text))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *arguments):
        pass
