# The pipeline of config.yml, with the download tasks overridden by tasks that generate data.
#   carrot etl --config offline.yml
params: {folder: data/offline}
plugins: [made_up.py]
include: [config.yml]
