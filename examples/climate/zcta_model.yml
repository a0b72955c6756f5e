climate:
  index: explicit
  tables:
    bronze_temperature:
      description: The daily temperature of each ZIP Code Tabulation Area, from zonal_statistics
      columns:
        - date: date
        - zcta: varchar(5)
        - kelvins: {type: float, source: [tmmx, tmmn], description: The daily maximum or minimum}
      primary_key: [zcta, date]

    silver_temperature:
      description: The temperatures in Celsius and Fahrenheit, with the state and city
      create: {type: view, from: bronze_temperature}
      columns:
        - date
        - zcta
        - temperature_in_C: {source: kelvins - 273.15}
        - temperature_in_F: {source: kelvins * 1.8 - 459.67}
        - us_state: {source: "zip_to_state(EXTRACT(YEAR FROM date)::int, zcta)"}
        - city: {source: "zip_to_city(EXTRACT(YEAR FROM date)::int, zcta)"}

    gold_temperature_by_state:
      description: Daily statistics by state, in which each area has equal weight regardless of its size
      create: {type: materialized view, from: silver_temperature, group by: [us_state, date]}
      columns:
        - us_state
        - date
        - t_span: {source: MAX(temperature_in_C) - MIN(temperature_in_C)}
        - t_mean_in_C: {source: AVG(temperature_in_C)}
        - t_mean_in_F: {source: AVG(temperature_in_F)}
