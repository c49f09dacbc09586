# Where kustomize finds the image in a WorkflowTemplate.
images:
  - {kind: WorkflowTemplate, path: spec/templates/container/image}
