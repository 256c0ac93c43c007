"""A real etcd of one member."""

import json

from harness import free_port


class Etcd:
    """`prefix` is a command that runs it on another host. With `certificate`, it wants TLS and that certificate."""

    def __init__(self, box, host="127.0.0.1", prefix=(), certificate=None):
        self._box, self._prefix, self._certificate = box, prefix, certificate
        self.port, self._peer_port = free_port(), free_port()
        self.address = f"{host}:{self.port}"
        self.start()

    def start(self):
        client = f"http{'s' if self._certificate else ''}://{self.address}"
        peer = f"http://127.0.0.1:{self._peer_port}"
        flags = [
            *("--data-dir=etcd", "--name=one", f"--initial-cluster=one={peer}"),
            *("--heartbeat-interval=20", "--election-timeout=200"),
            *(f"--listen-client-urls={client}", f"--advertise-client-urls={client}"),
            *(f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}"),
        ]
        if name := self._certificate:
            flags += [f"--cert-file={name}.pem", f"--key-file={name}.key"]
            flags += [f"--trusted-ca-file={name}.pem", "--client-cert-auth"]
        program, *arguments = *self._prefix, "etcd", *flags
        self.process = self._box.start(*arguments, program=program)
        self.process.expect("(?i)ready to serve client requests")

    def get(self, name):
        """The value of one of the keys of the job named `job`, or None."""
        script = f"""if True:
            import base64, json, urllib.request
            body = json.dumps({{"key": base64.b64encode({f"/dtrain/job/{name}".encode()!r}).decode()}}).encode()
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({{}}))
            found = json.load(opener.open("http://{self.address}/v3/kv/range", body)).get("kvs")
            print(json.dumps(found and base64.b64decode(found[0]["value"]).decode()))
        """
        program, *arguments = *self._prefix, "python", "-c", script
        return json.loads(self._box.run(*arguments, program=program, status=0).stdout)
