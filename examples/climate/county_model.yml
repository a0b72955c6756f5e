climate:
  index: explicit
  tables:
    bronze_temperature:
      description: The daily temperature of each county, from zonal_statistics
      columns:
        - date: date
        - county: varchar(5)
        - kelvins: {type: float, source: [tmmx, tmmn], description: The daily maximum or minimum}
      primary_key: [county, date]

    silver_temperature:
      description: The temperatures in Celsius and Fahrenheit, with the state
      create: {type: view, from: bronze_temperature}
      columns:
        - date
        - county
        - temperature_in_C: {source: kelvins - 273.15}
        - temperature_in_F: {source: kelvins * 1.8 - 459.67}
        - us_state: {source: "LEFT(county, 2)", description: The state's FIPS code}

    gold_temperature_by_state:
      description: Daily statistics by state, in which each area has equal weight regardless of its size
      create: {type: materialized view, from: silver_temperature, group by: [us_state, date]}
      columns:
        - us_state
        - date
        - t_span: {source: MAX(temperature_in_C) - MIN(temperature_in_C)}
        - t_mean_in_C: {source: AVG(temperature_in_C)}
        - t_mean_in_F: {source: AVG(temperature_in_F)}
