load: &load-local
  output: output/demo/
  merge_output: true

transform:
  data:
    input: examples/clinic/dumps/
    rules: examples/clinic/rules.json
    <<: *load-local
