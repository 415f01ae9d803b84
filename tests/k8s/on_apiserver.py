"""`make test-apiserver`: apply the manifests to a real kube-apiserver and etcd, on loopback.

There is no operator and no node, so objects are validated and stored, and nothing runs.
"""

import json
import secrets
from functools import partial

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from tests.k8s.manifests import K8S, Overlay, render
from tests.k8s.tools import Refused, crd_file, in_background, run
from tests.support.server import free_port, wait_until


def signing_key():
    return ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.TraditionalOpenSSL,
        serialization.NoEncryption(),
    )


@pytest.fixture(scope="module")
def etcd(tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("etcd"), f"http://127.0.0.1:{free_port()}"
    options = (
        f"--data-dir={folder / 'data'}",
        f"--listen-client-urls={url}",
        f"--advertise-client-urls={url}",
        f"--listen-peer-urls=http://127.0.0.1:{free_port()}",
    )
    with in_background(folder, "etcd", *options):
        yield url


@pytest.fixture(scope="module")
def kubectl(etcd, tmp_path_factory):
    """kubectl for a new API server that has KubeRay's CRD. It never reads the user's config."""
    crd = crd_file()
    folder, port, token = tmp_path_factory.mktemp("apiserver"), free_port(), secrets.token_hex()
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    (folder / "key.pem").write_bytes(signing_key())
    (folder / "kubeconfig").touch()
    options = (
        f"--etcd-servers={etcd}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",  # It refuses a loopback address.
        f"--secure-port={port}",
        f"--cert-dir={folder}",
        f"--token-auth-file={folder / 'tokens.csv'}",
        "--authorization-mode=RBAC",
        "--service-account-issuer=thinkserve",
        f"--service-account-key-file={folder / 'key.pem'}",
        f"--service-account-signing-key-file={folder / 'key.pem'}",
        "--disable-admission-plugins=ServiceAccount",  # No controller makes the default account.
    )
    kubectl = partial(
        run,
        "kubectl",
        f"--kubeconfig={folder / 'kubeconfig'}",
        f"--cache-dir={folder / 'cache'}",
        f"--server=https://127.0.0.1:{port}",
        f"--certificate-authority={folder / 'apiserver.crt'}",
        f"--token={token}",
    )
    with in_background(folder, "kube-apiserver", *options) as check_alive:

        def succeeds(*words):
            check_alive()
            try:
                kubectl(*words)
            except Refused:
                return False
            return True

        wait_until(lambda: succeeds("get", "namespace", "default"), what="the API server")
        kubectl("create", "--filename", crd)
        wait_until(lambda: succeeds("get", "rayservices"), what="the CRD")
        yield kubectl


def try_to_create(kubectl, manifest):
    words = ("create", "--dry-run=server", "--validate=strict", "--output=name", "--filename=-")
    return kubectl(*words, stdin=json.dumps(manifest)).strip()


def as_pod(pods):
    metadata = pods.template["metadata"] | {"name": "ray"}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": pods.spec}


def test_the_overlay_is_accepted_and_stored(kubectl, overlay):
    namespace = overlay.folder.removeprefix("overlays/")
    kubectl("create", "namespace", namespace)
    kubectl("apply", "-n", namespace, "--validate=strict", "--kustomize", K8S / overlay.folder)
    stored = json.loads(kubectl("get", "-n", namespace, "rayservice/thinkserve", "--output=json"))
    assert stored["spec"]["serveConfigV2"] == overlay.service["spec"]["serveConfigV2"]


def test_the_templates_make_valid_pods(kubectl, overlay):
    """The CRD checks only their shape: not that a mount has a volume, or a GPU a limit."""
    for pods in overlay.pods:
        assert try_to_create(kubectl, as_pod(pods)) == "pod/ray"


def test_the_dashboard_is_accepted(kubectl):
    (dashboard,) = render("monitoring", "ConfigMap")
    assert try_to_create(kubectl, dashboard) == "configmap/thinkserve-dashboard"


def test_an_unknown_field_is_refused(kubectl):
    overlay = Overlay("cpu")
    overlay.cluster["authOption"] = {}
    with pytest.raises(Refused, match=r"unknown field.*authOption"):
        try_to_create(kubectl, overlay.service)


def test_a_mount_with_no_volume_is_refused(kubectl):
    workers = Overlay("cpu").workers
    del workers.spec["volumes"]
    with pytest.raises(Refused, match="volumeMounts"):
        try_to_create(kubectl, as_pod(workers))
