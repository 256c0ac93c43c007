"""The manifest under a real API server and real controllers. The test plays the kubelets' part.

conda-forge has the programs, as kubernetes-server and kubernetes-client.
"""

import json
from datetime import UTC, datetime

import pytest
from etcd import Etcd
from harness import ROOT, eventually, free_port
from nodes import needs_programs

pytestmark = needs_programs("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "openssl")


@pytest.fixture
def kubectl(box):
    port = free_port()
    box.run("genrsa", "-out", "accounts.key", "2048", program="openssl", status=0)
    box.write("tokens", "secret,admin,admin,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "insecure-skip-tls-verify": True}
    config = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "secret"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    box.write("config", json.dumps(config))
    box.start(
        *(
            f"--etcd-servers=http://{Etcd(box).address}",
            "--cert-dir=certificates",
            "--token-auth-file=tokens",
        ),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}"),
        *("--endpoint-reconciler-type=none", "--disable-admission-plugins=ServiceAccount"),
        *("--service-account-key-file=accounts.key", "--service-account-signing-key-file=accounts.key"),
        "--service-account-issuer=test",
        program="kube-apiserver",
    )

    def run(*arguments, status=0, **options):
        return box.run(
            "--kubeconfig=config",
            "--cache-dir=cache",
            *arguments,
            program="kubectl",
            status=status,
            **options,
        ).stdout

    eventually(lambda: run("get", "namespace", "default", status=None))
    controllers = (
        "--controllers=job-controller,node-lifecycle-controller,taint-eviction-controller",
        "--node-monitor-grace-period=20s",
        "--node-monitor-period=1s",
        "--leader-elect=false",
        "--secure-port=0",
    )
    box.start("--kubeconfig=config", *controllers, program="kube-controller-manager")
    return run


def test_a_dead_nodes_pod_is_replaced_under_its_index(kubectl):
    def create(kind, name, **fields):
        text = json.dumps({"apiVersion": "v1", "kind": kind, "metadata": {"name": name}, **fields})
        kubectl("create", "-f", "-", input=text, stdin=None)

    def pods(index):
        found = kubectl(
            "get", "pods", "-l", f"batch.kubernetes.io/job-completion-index={index}", "-o", "json"
        )
        return json.loads(found)["items"]

    def heartbeat(node):
        ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": datetime.now(UTC).strftime("%FT%TZ")}
        status = json.dumps({"status": {"conditions": [ready]}})
        return kubectl("patch", "node", node, "--subresource=status", "--type=merge", "-p", status)

    kubectl("apply", "--validate=strict", "-f", ROOT / "configs/cluster/kubernetes.yaml")
    for index in range(2):
        (pod,) = eventually(lambda index=index: pods(index))
        name = pod["metadata"]["name"]
        assert (pod["spec"]["hostname"], pod["spec"]["subdomain"]) == (f"dtrain-{index}", "dtrain")
        create("Node", f"node-{index}")
        heartbeat(f"node-{index}")
        create("Binding", name, target={"kind": "Node", "name": f"node-{index}"})
        kubectl(
            "patch",
            "pod",
            name,
            "--subresource=status",
            "--type=merge",
            "-p",
            '{"status":{"phase":"Running"}}',
        )

    # Node 1 is heard no more, and so never confirms that its pod has ended.
    both = eventually(lambda: heartbeat("node-0") and len(found := pods(1)) == 2 and found)
    assert sorted("deletionTimestamp" in pod["metadata"] for pod in both) == [False, True]
    uid = json.loads(kubectl("get", "job", "dtrain", "-o", "json"))["metadata"]["uid"]
    assert {pod["metadata"]["labels"]["batch.kubernetes.io/controller-uid"] for pod in both} == {uid}
    assert len(pods(0)) == 1
