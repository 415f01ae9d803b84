IMAGE ?= thinkserve:0.1.0

.PHONY: tools test-apiserver image

# What tests/k8s needs. Without these its tests skip, or fail if THINKSERVE_REQUIRE_TOOLS=1.
tools:
	k8s/install-tools.sh kustomize prometheus promtool

test-apiserver: $(INSTALLED)
	k8s/install-tools.sh kustomize kubectl kube-apiserver etcd
	THINKSERVE_REQUIRE_TOOLS=1 $(BIN)/pytest tests/k8s/on_apiserver.py

image:
	docker build --tag $(IMAGE) .
