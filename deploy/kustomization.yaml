# What a cluster with nsgx nodes needs beside Intel's device plugin and webhook. `serve/` is not
# here on purpose: it belongs to another cluster.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - node
