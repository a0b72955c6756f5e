steps:
  data://meadow/demo/2024-06-01/electricity:
    - snapshot://demo/2024-06-01/electricity.csv
  data://garden/demo/2024-06-01/electricity:
    - data://meadow/demo/2024-06-01/electricity
    - data://garden/demo/2024/population
  data://grapher/demo/2024-06-01/electricity:
    - data://garden/demo/2024-06-01/electricity

include:
  - dag/population.yml
