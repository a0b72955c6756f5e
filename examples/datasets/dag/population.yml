steps:
  data://garden/demo/2024/population:
    - snapshot://demo/2024/population.csv
